# shellcheck shell=bash
# Stands in for gcloud and docker, as BASH_ENV. It remembers what was made in the working folder,
# and appends each call to `calls`, with a NUL after each word.

record() { { printf '%s\0' "$@" && echo; } >>calls; }

sleep() { :; }

gcloud() {
    record gcloud "$@"
    local words=" $* " name
    name=${words#* describe } name=${name#* create } name=${name%% *} name=${name%@*}
    [[ $words =~ --project=([^ ]+) ]] && name+=-${BASH_REMATCH[1]}
    [[ $words =~ --region=([^ ]+) ]] && name+=-${BASH_REMATCH[1]}
    case $words in
    *" ${FAIL:-never} "*) return 1 ;;
    *" projects describe "*) echo 1234 ;;
    *" instances list "*) echo "${VM_ACCOUNT-ctl@mine.iam.gserviceaccount.com}" ;;
    *ipCidrRange*) printf '10.%d.0.0/20\tvpc\n' $(($(cksum <<<"$name" | cut -d' ' -f1) % 250)) ;;
    *" subnets describe "*) echo vpc ;;
    *" routers list "*) cat "nats${5#--regions=}" 2>/dev/null || : ;;
    *" nats create "*) printf 'LIST\t/subnetworks/%s\n' "${words##*=}" | tr -d ' ' >>"nats${8#--region=}" ;;
    *" describe "*) test -e "made-$2-$name" ;;
    *" create "*) mkdir "made-$2-$name" ;;
    esac
}

docker() {
    record docker "$@"
    case $1 in
    manifest) grep -sqxF "$3" pushed || { echo "${REGISTRY_SAYS:-no such manifest}" >&2 && false; } ;;
    build) grep -q SLURM_VERSION ;;
    push) echo "$2" >>pushed ;;
    esac
}
