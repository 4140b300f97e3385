#!/bin/sh
# Runs as root on a slice's first host, when Google has given notice of the slice's preemption.
# Drains the slice, and relays the notice to every host of the running job, on its other slices too.
# Each host's agent then signals the job's processes there, once, however many slices have notice.
#
# usage: notice.sh [DEADLINE JOB]    as deadline.sh runs it, for an end that is known ahead
#
# Jobs that share a host each have a lead time of their own, so then only JOB gets the notice.
set -u

kit=@KIT@
notices=@NOTICES@
read -r own <$kit/slice
read -r PATH <@PATH_FILE@
export PATH
# shellcheck source=slurm_tpu/worker/inside/jobs.sh
. $kit/jobs.sh
# shellcheck source=slurm_tpu/worker/inside/nodes.sh
. $kit/nodes.sh
# shellcheck source=slurm_tpu/worker/inside/sharing.sh
. $kit/sharing.sh
# shellcheck source=slurm_tpu/worker/inside/signal_option.sh
. $kit/signal_option.sh

if [ $# -eq 0 ]; then
    deadline=$(date -d '@NOTICE_SECONDS@ seconds' +%s) reason="@PREEMPTION_NOTICE@"
    news="Google has given notice that it will preempt $own"
else
    deadline=$1 reason="@DEADLINE_NOTICE@"
    news="$own is due for maintenance or the end of its term at $(date -u -d "@$1" +%FT%TZ)"
fi
# Maintenance may come hours into its window, and a job that ends by then has finished its work.
expiry=$((deadline + 300))

# script_is_elsewhere HET_JOB: succeeds if the job may be requeued, but its batch script runs on one
# of the site's nodes, where there is no task_epilog.sh to requeue it.
script_is_elsewhere() {
    case $1 in [1-9]*) ;; *) return 1 ;; esac
    host=$(squeue --all --noheader --jobs="$1" \
        --Format='HetJobOffset: ,BatchFlag: ,Requeue: ,BatchHost:' |
        while read -r offset is_batch may_requeue host; do
            [ "$offset$is_batch$may_requeue" != 011 ] || echo "$host"
        done)
    is_sites_node "$host"
}

is_sites_node() {
    [ -n "$1" ] && describe_nodes "$1" | { read -r _ _ _ zone && [ -z "$zone" ]; }
}

# Prints "JOB HET_JOB UID GID START USER ACCOUNT" for each job that is running on this slice.
# Slurm has no query for a node's jobs, so for a busy slice this reads the whole queue.
running_jobs() {
    if nodes=$(describe_nodes "$own"); then
        case $nodes in *State=ALLOCATED* | *State=MIXED*) ;; *) return ;; esac
    fi
    SLURM_TIME_FORMAT=%s squeue --all --noheader --nodelist="$own" --states=running \
        --Format='JobID: ,HetJobID: ,UserID: ,GroupID: ,StartTime: ,UserName: ,Account:'
}

# relay ID=NAME SIGNAL: sends the notice to one component's hosts, as the job's owner, whom alone
# Slurm allows to. It fails for a component on the site's nodes, which have no such folder.
relay() {
    file=$notices/sent.${1%=*}
    printf '%s\n' "$kind" "$SLURM_TPU_NODE $expiry ${1%=*} $2" >"$file"
    setpriv --reuid="$uid" --regid="$gid" --clear-groups \
        sbcast --force --jobid="${1#*=}" "$file" "$(notice_file "${1%=*}")"
}

# pass_signal_on ID=NAME: has the component's own --signal sent, by its hosts' agents, or on
# the site's nodes by Slurm. Fails if it has none.
pass_signal_on() {
    option=$(signal_option "${1%=*}") && [ -n "$option" ] || return 1
    if relay "$1" "$option" || ! is_sites_node "$(job_fields "${1%=*}" BatchHost:)"; then
        return 0
    fi
    name=${option%@*}
    case ${option%"${name#*:}"*} in *[Bb]*) batch=--batch ;; *) batch='' ;; esac
    case ${name#*:} in *[Kk][Ii][Ll][Ll] | 9) return ;; esac # scancel would cancel the job
    scancel $batch --signal="${name#*:}" "$(job_fields "${1%=*}" JobArrayID:)"
}

# tell_job: relays the notice to every component before any is signalled, as the job must not end
# before its script's host has the notice. Succeeds if the job gets any signal.
tell_job() {
    case $het_job in
        [1-9]*) parts=$(squeue --all --noheader --jobs="$het_job" --Format=JobID:=,JobArrayID:) ;;
        *) parts=$job=$job ;;
    esac
    for part in $parts; do relay "$part" '' & done
    wait
    senders='' signalled=$SLURM_TPU_PREEMPTION_SIGNAL
    for part in $parts; do
        pass_signal_on "$part" &
        senders="$senders $!"
    done
    for sender in $senders; do wait "$sender" && signalled=yes; done
    scontrol notify "$job" "@PREFIX@ $news"
    [ -n "$signalled" ]
}

# describe_run JOBS: prints the end of the Reason. A requeue erases the run from Slurm, and the
# controller may not have seen the run before then.
describe_run() {
    printf '%s\n' "$1" | while read -r id _ _ _ start user account; do
        account=${account#(null)}
        [ -z "$id" ] || printf ' %s' "@RUN_AT_NOTICE($id, $start, $user, $account)@"
    done
}

# drain JOBS: leaves out hosts that are out of service or powering down, to keep their Reason.
drain() {
    hosts=$(describe_nodes "$own" | while read -r name _ state _; do
        case $state in *DRAIN* | *DOWN* | *FAIL*) ;; *) printf '%s,' "$name" ;; esac
    done)
    [ -z "$hosts" ] || scontrol update nodename="${hosts%,}" state=drain \
        reason="$reason$(describe_run "$1")"
}

# give_notice: tells the job that the caller has read from a line of running_jobs.
give_notice() {
    if script_is_elsewhere "$het_job"; then kind=requeue; else kind=preempted; fi
    if tell_job && [ $kind = requeue ]; then
        # The requeue comes as late as is safe, so that the job's tasks can save their work.
        left=$((deadline - 5 - $(date +%s)))
        sleep $((left > 0 ? left : 0))
    fi
    if [ $kind = requeue ] && is_running "$job" --nodelist="$own"; then
        scontrol requeue incomplete "$het_job"
    fi
}

jobs=$(running_jobs)
drain "$jobs"
# Another job may have started just before the drain.
if is_shared_host || [ -z "$jobs" ] || ! is_running "${jobs%% *}" --nodelist="$own"; then
    jobs=$(running_jobs)
fi
[ $# -lt 2 ] || ! has_one_chip "$2" || jobs=$(printf '%s\n' "$jobs" | grep "^$2 ")
[ -z "$jobs" ] || printf '%s\n' "$jobs" | {
    while read -r job het_job uid gid _; do give_notice & done
    wait
}
