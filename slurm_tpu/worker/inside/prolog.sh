#!/bin/sh
# As root, before a job's first task on this host: its user's account, and its other slices.
set -u

kit=/opt/slurm-tpu
job=/run/slurm/job # what task_prolog.sh needs to know of the other slices
read -r PATH </run/slurm/path
export PATH
# shellcheck source=slurm_tpu/worker/inside/accounts.sh
. $kit/accounts.sh

# field KEY LINE: sets $value from a line of `scontrol --oneliner`.
field() {
    value=" $2"
    value=${value#*" $1="}
    value=${value%% *}
}

# A hostlist for each of the job's components, in order.
components() {
    scontrol --oneliner show job "${SLURM_HET_JOB_ID:-$SLURM_JOB_ID}" | while read -r line; do
        field NodeList "$line"
        printf '%s\n' "$value"
    done
}

# With PrologFlags=Alloc this may run while another component is still booting.
booted_nodes() {
    while nodes=$(scontrol --oneliner show node "$1"); do
        case $nodes in
            *POWERING_UP* | *State=ALLOCATED*POWERED_DOWN* | *State=MIXED*POWERED_DOWN*) sleep 2 ;;
            *) printf '%s\n' "$nodes" && break ;;
        esac
    done
}

# Replaces the last job's names. The slice's own are in the file from the start.
publish_names() {
    kept=$(while IFS= read -r line; do
        [ "${line%' # job'}" != "$line" ] || printf '%s\n' "$line"
    done </etc/hosts)
    added=$(printf '%s\n' "$1" | while read -r line; do
        field NodeAddr "$line"
        case $value in '' | *[!0-9.]*) continue ;; esac
        address=$value
        field NodeName "$line"
        printf '%s %s # job\n' "$address" "$value"
    done)
    printf '%s\n%s\n' "$kept" "$added" >/etc/hosts
}

learn_other_slices() {
    all='' leaders='' slices=0 this='' coordinator=''
    set -f
    for hostlist in $(components); do
        nodes=$(booted_nodes "$hostlist")
        all="$all$nodes
"
        field NodeName "$nodes"
        leaders="$leaders $value"
        field Gres "$nodes"
        case ,$value in *,tpu:*) ;; *) continue ;; esac
        [ "$hostlist" != "$own" ] || this=$slices
        field NodeAddr "$nodes"
        coordinator=${coordinator:-$value}
        slices=$((slices + 1))
    done
    [ -n "$all" ] || return 1
    publish_names "$all"
    if [ -n "${SLURM_HET_JOB_ID-}" ] && [ -n "$this" ]; then
        echo "heterogeneous $slices $this $coordinator $leaders" >$job
    fi
}

umask 022
: >/run/slurm-tpu/started
: >$job
rm -rf /run/slurm-tpu-notices/relayed/job # it was about another slice of the last job
add_account "$SLURM_JOB_USER" "$SLURM_JOB_UID" "${SLURM_JOB_GID:-$SLURM_JOB_UID}" \
    "/home/$SLURM_JOB_USER"

read -r own <$kit/slice
if [ -n "${SLURM_HET_JOB_ID-}" ] || [ "${SLURM_JOB_NODELIST:-${SLURM_NODELIST-}}" != "$own" ] ||
    [ -s $kit/unresolved ]; then
    # Failing would drain a healthy slice, and many jobs never look a name up.
    learn_other_slices || echo unknown >$job
fi
