#!/bin/sh
# Runs as root, beside slurmd. On a slice's first host, gives a job notice of the TPU's deadline:
# its maintenance, or the end of its flex-start or its reservation. The agent writes that time.
#
# A job that gets no signal has no use for a notice, and keeps its TPU to the end.
set -u
export SLURM_TIME_FORMAT=%s

kit=@KIT@
# shellcheck source=slurm_tpu/worker/inside/jobs.sh
. $kit/jobs.sh
# shellcheck source=slurm_tpu/worker/inside/signal_option.sh
. $kit/signal_option.sh
# shellcheck source=slurm_tpu/worker/inside/steps.sh
. $kit/steps.sh
# shellcheck source=slurm_tpu/worker/inside/sharing.sh
. $kit/sharing.sh
round=2 least_lead=@NOTICE_SECONDS@ # seconds

# notice_time JOB: prints when the job is due its notice. Fails if Slurm does not show it running.
# Half of its time passes first, or a job with a long lead time might never do any work.
notice_time() {
    start=$(job_fields "$1" StartTime: --states=running) && [ -n "$start" ] || return
    option=$(signal_option "$1")
    [ -n "$option$SLURM_TPU_PREEMPTION_SIGNAL" ] || { echo "$deadline" && return; }
    case $option in
        *@*) lead=$(printf '%s' "${option##*@}" | grep -o '[1-9][0-9]\{0,4\}$') ;;
        ?*) lead=60 ;; # Slurm's default
    esac
    [ "${lead:-0}" -gt $least_lead ] || lead=$least_lead
    half=$(((deadline - start) / 2))
    echo $((deadline - (lead < half ? lead : half) - round))
}

known=' ' # JOB:DEADLINE:DUE for each job, the newest first
while sleep $round; do
    read -r deadline 2>/dev/null <@PRIVATE@/@DEADLINE@ || continue
    for step in $(steps_here); do
        job=${step#*:}
        case $known in
            *" $job:$deadline:"*) due=${known#*" $job:$deadline:"} && due=${due%% *} ;;
            *)
                due=$(notice_time "$job") || continue
                known=" $job:$deadline:$due$known"
                ;;
        esac
        now=$(date +%s)
        if [ "$due" -le "$now" ] && [ "$now" -lt "$deadline" ]; then
            $kit/notice.sh "$deadline" "$job"
            known=" $job:$deadline:$deadline$known"
        fi
    done
done
