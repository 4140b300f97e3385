# shellcheck shell=sh
# Finding a job's --signal, which no version of Slurm shows, to a client or to the submit guard.
# So this reads what the job was submitted with: its command line, its environment and its script.
#
# The job's owner wrote all three. The worst that they can do is to get their own job a signal.

# signal_option JOB: prints the job's --signal, such as B:USR1@90, or nothing.
signal_option() (
    set -f
    asked=$1
    # shellcheck disable=SC2046 # a word for each field
    set -- $(job_fields "$asked" 'HetJobID: ,HetJobOffset: ,BatchFlag: ,UserID: ,GroupID:')
    [ $# -eq 5 ] || return
    case $1 in [1-9]*) leader=$1 offset=$2 ;; *) leader=$asked offset=0 ;; esac
    found=$(last_signal "$offset" "$(submit_line "$asked")")
    if [ "$3" = 0 ]; then
        : "${found:=$(signal_variable "$4" "$5" 'S\(LURM\|ALLOC\)_SIGNAL' "$asked")}"
    else
        : "${found:=$(signal_variable "$4" "$5" SBATCH_SIGNAL "$asked")}"
        : "${found:=$(last_signal "$offset" "$(directives "$leader")")}"
    fi
    case $found in *[!A-Za-z0-9:@]*) ;; *) printf '%s' "$found" ;; esac
)

# submit_line JOB: prints the arguments of the command that submitted the job. scontrol has them
# from Slurm 25.11. Before that only slurmdbd has, if there is one and this host can reach it.
submit_line() {
    shown=$(scontrol show job "$1")
    case $shown in
        *'   SubmitLine='*) shown=${shown#*'   SubmitLine='} ;;
        *) shown=$(timeout 2 sacct --noheader --parsable2 --allocations --jobs="$1" \
            --format=SubmitLine 2>/dev/null) ;;
    esac
    printf '%s' "${shown#* }"
}

# signal_variable UID GID NAME JOB: prints the variable's value in the user's processes on this
# host, or only in the job's own if others share the host. The caller has read sharing.sh.
signal_variable() (
    set +f
    as_user="setpriv --reuid=$1 --regid=$2 --clear-groups" files='/proc/[0-9]*/environ'
    # shellcheck disable=SC2086 # a word for each file
    ! has_one_chip "$4" || files=$($as_user grep -lszx "SLURM_JOB_ID=$4" $files)
    # shellcheck disable=SC2086
    $as_user grep -hsz "^$3=" $files /dev/null |
        tr '\0' '\n' | { IFS='=' read -r _ value && printf '%s' "$value"; }
)

# directives JOB: prints the script's #SBATCH lines as arguments, with ":" between components.
directives() {
    scontrol write batch_script "$1" - | while read -r first rest; do
        case $first in
            '#SBATCH') ;;
            '' | '#'*) continue ;;
            *) break ;;
        esac
        case $rest in hetjob* | packjob*) echo : ;; *) printf '%s\n' "${rest%%[[:space:]]#*}" ;; esac
    done | tr -d "\"'"
}

# last_signal OFFSET ARGUMENTS: prints the last --signal for that component or an earlier one, as
# Slurm passes the option on to later components.
#
# Slurm joins the arguments with spaces, so the job's own command runs on from the options. That may
# be `timeout --signal=INT`, so from there on only a value in Slurm's own form, with a time, counts.
last_signal() {
    components_left=$1 previous='' in_command='' last=''
    for word in $2; do
        value=''
        case $previous/$word in
            */:) if [ $((components_left -= 1)) -lt 0 ]; then break; else in_command=''; fi ;;
            */--wrap*) in_command=yes ;;
            --signal/*) value=$word ;;
            */--signal=*) value=${word#*=} ;;
        esac
        case $word in -* | :) ;; *) takes_a_value "$previous" || in_command=yes ;; esac
        case $in_command/$value in /?* | yes/*@*) last=$value ;; esac
        previous=$word
    done
    printf '%s' "$last"
}

takes_a_value() {
    case $1 in --*=*) return 1 ;; -? | --*) return 0 ;; *) return 1 ;; esac
}
