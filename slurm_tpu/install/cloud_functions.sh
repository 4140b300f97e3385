# shellcheck shell=bash
set -euo pipefail
export CLOUDSDK_CORE_DISABLE_PROMPTS=1
failures=0 networks="" host_ranges=""

# Runs a command that changes something. The rest goes on if it fails, as in another's project.
attempt() {
    echo "+ $*" >&2
    "$@" >/dev/null || failures=$((failures + 1))
}

exists() { "$@" >/dev/null 2>&1; }

project_number() { gcloud projects describe "$1" --format='value(projectNumber)'; }

account_of_vm() { # PROJECT NAME
    gcloud compute instances list --project="$1" --filter="name=$2" \
        --format='value(serviceAccounts[0].email)'
}

make_account() { # PROJECT EMAIL
    exists gcloud iam service-accounts describe "$2" --project="$1" && return
    attempt gcloud iam service-accounts create "${2%@*}" --project="$1"
    sleep 60 # IAM may need that long to learn of a new account
}

make_repository() { # PROJECT LOCATION NAME
    exists gcloud artifacts repositories describe "$3" --project="$1" --location="$2" ||
        attempt gcloud artifacts repositories create "$3" --project="$1" --location="$2" \
            --repository-format=docker
}

grant() { # ACCOUNT ROLE GCLOUD_GROUP RESOURCE [FLAG...]
    local group
    read -ra group <<<"$3"
    attempt gcloud "${group[@]}" add-iam-policy-binding "${@:4}" \
        --member="serviceAccount:$1" --role="roles/$2"
}

# Adds a subnetwork's addresses to host_ranges, and its network to those that get our rules.
use_subnet() { # PROJECT REGION NAME
    local found range network
    found=$(gcloud compute networks subnets describe "$3" --project="$1" --region="$2" \
        --format='value(ipCidrRange,network.basename())')
    read -r range network <<<"$found"
    host_ranges=${host_ranges:+$host_ranges,}${range:?}
    [[ "$networks " = *" $1/$network "* ]] || networks+=" $1/$network"
}

# Makes or updates an ingress rule in each network. An empty flag clears what a rule had before.
allow() { # NAME PORTS FLAG...
    local each name flag given=()
    for flag in "${@:3}"; do [[ $flag = *= ]] || given+=("$flag"); done
    for each in $networks; do
        name=${1:0:52}-$(cksum <<<"$1 $each" | cut -d' ' -f1)
        if exists gcloud compute firewall-rules describe "$name" --project="${each%/*}"; then
            attempt gcloud compute firewall-rules update "$name" --project="${each%/*}" \
                --allow="$2" "${@:3}"
        else
            attempt gcloud compute firewall-rules create "$name" --project="${each%/*}" \
                --network="${each#*/}" --allow="$2" "${given[@]}"
        fi
    done
}

private_google_access() { # PROJECT REGION SUBNET
    attempt gcloud compute networks subnets update "$3" --project="$1" --region="$2" \
        --enable-private-ip-google-access
}

# Gives the subnetwork Cloud NAT, unless a gateway serves it already.
nat() { # PROJECT REGION SUBNET
    local network served name place=(--project="$1" --region="$2")
    network=$(gcloud compute networks subnets describe "$3" "${place[@]}" \
        --format='value(network.basename())')
    served=$(gcloud compute routers list --project="$1" --regions="$2" \
        --filter="network~/$network\$" --flatten=nats \
        --format='value(nats.sourceSubnetworkIpRangesToNat,nats.subnetworks[].name)')
    grep -qE "ALL_SUBNETWORKS|/subnetworks/$3(;|\$)" <<<"$served" && return
    name=slurm-tpu-$(cksum <<<"$3" | cut -d' ' -f1)
    exists gcloud compute routers describe "$name" "${place[@]}" ||
        attempt gcloud compute routers create "$name" "${place[@]}" --network="$network"
    attempt gcloud compute routers nats create "$name" --router="$name" "${place[@]}" \
        --auto-allocate-nat-external-ips --nat-custom-subnet-ip-ranges="$3"
}

# Builds and pushes an image only if the registry says that it has none of that name.
build_image() { # IMAGE DOCKER_BUILD_FLAG...
    local said before=$failures
    said=$(docker manifest inspect "$1" 2>&1) && return
    if [[ $said = *"no such manifest"* || $said = *"manifest unknown"* ]]; then
        attempt docker build --platform=linux/amd64 --tag="$1" "${@:2}" - <"$DOCKERFILE"
        ((failures > before)) || attempt docker push "$1"
    else
        echo "Cannot tell whether $1 exists: $said" >&2
        failures=$((failures + 1))
    fi
}

finish() {
    ((failures)) || return 0
    echo "$failures of these steps failed. Fix the causes above, and run this again." >&2
    exit 1
}
