#!/bin/sh
# Is scontrol to the site's HealthCheckProgram. That program was written for other machines, and may
# fail a sound TPU host. So it may drain this host and lift its own drain, but it cannot end a job
# or replace anyone else's Reason. Every other command goes to the real scontrol.

scontrol=@PRIVATE@/scontrol
host=$(uname -n)

# Sets $node, $state and $reason from the arguments of `scontrol update`, whose words may be cut.
read_update() {
    updates='' node='' state='' reason=''
    for word; do
        lower=$(printf '%s' "$word" | tr '[:upper:]' '[:lower:]')
        case $lower in
            u | up | upd | upda | updat | update) updates=yes ;;
            nod=* | node=* | noden=* | nodena=* | nodenam=* | nodename=*) node=${word#*=} ;;
            s=* | st=* | sta=* | stat=* | state=*) state=${lower#*=} ;;
            r=* | re=* | rea=* | reas=* | reaso=* | reason=*) reason=${word#*=} ;;
        esac
    done
    reason=${reason#\"} && reason=${reason%\"}
    [ -n "$updates" ] && [ "$node" = "$host" ] && [ -n "$state$reason" ]
}

# Sets $status to booting, open, or closed by the "check" or by "others".
read_status() {
    shown=$($scontrol --all show node "$host") || exit
    case $(printf '%s\n' "$shown" | grep -m1 '^ *State=') in
        *=DOWN* | *DRAIN* | *FAIL*) status=others ;;
        @BOOTING_PATTERN@) status=booting && return ;;
        *) status=open && return ;;
    esac
    case $shown in *"@BY_HEALTH_CHECK@"*) status=check ;; esac
}

drain() {
    [ $status != others ] || exit 0
    reason=${reason%"@BY_HEALTH_CHECK@"}
    exec $scontrol update "nodename=$host" state=drain "reason=${reason:-failed}@BY_HEALTH_CHECK@"
}

read_update "$@" || exec $scontrol "$@"
read_status
case $state:$status in
    dra*:booting | down:booting | fai*:booting | power_d*:booting)
        # slurmd runs the check before it registers, when a drain would requeue the job that waits.
        # Slurm kills the check's process group when the check ends.
        # shellcheck disable=SC2016 # for that shell to expand
        setsid --fork sh -c 'sleep 2 && exec "$0" "$@"' "$0" "$@" </dev/null >/dev/null 2>&1
        ;;
    dra*:* | down:* | fai*:* | power_d*:* | :check) drain ;;
    *:check) exec $scontrol "$@" ;;
esac
