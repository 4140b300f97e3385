#!/bin/sh
# Keeps what a requeued batch job wrote in its earlier runs. Slurm empties the job's output files at
# each launch, and neither the submit guard nor one partition can ask it to append. So the Prolog
# copies each file, and the script's TaskProlog writes the copy back before the script starts.
#
# usage: earlier_output.sh save           as root, in the Prolog
#        earlier_output.sh restore PID JOB    as the user, in the TaskProlog of that task
#        earlier_output.sh forget         as root, in the Epilog
#        earlier_output.sh copy PATH SUFFIX any|own    as the user, for `save`
set -u

# A folder for each job holds the copies' suffix, and the path of each stream.
all_notes=/run/slurm/earlier-output
nobody=65534
no_task=4294967294 # what Slurm writes for %a outside an array
read -r PATH <@PATH_FILE@
export PATH

# symbol LETTER WIDTH: sets $value to what Slurm writes for it in the name of a batch job's file.
symbol() {
    case $1 in
        %) value=% && return ;;
        N) value=$SLURMD_NODENAME && return ;;
        s) value='batch' && return ;;
        u) value=$SLURM_JOB_USER && return ;;
        x) job_text "$SLURM_JOB_ID" Name; value=${text-} && return ;;
        A) value=$array ;;
        a) value=$task ;;
        b) value=$((task % 10)) ;;
        j | J) value=$SLURM_JOB_ID ;;
        n | t) value=0 ;;
        *) value=%$2$1 && return ;; # %r and %S name a new file for each run
    esac
    while [ ${#value} -lt "${2:-0}" ] && [ ${#value} -lt 10 ]; do value=0$value; done
}

# expand PATTERN: sets $path to the file that Slurm will open. A backslash turns all symbols off.
expand() {
    path='' rest=$1
    case $1 in /*) ;; *) path=${SLURM_JOB_WORK_DIR%/}/ ;; esac
    case $1 in *\\*) path=$path$(printf %s "$1" | sed 's/\\\(\\\{0,1\}\)/\1/g') && return ;; esac
    while [ "${rest#*%}" != "$rest" ]; do
        path=$path${rest%%\%*} rest=${rest#*%}
        width=${rest%%[!0-9]*}
        rest=${rest#"$width"}
        symbol "${rest%"${rest#?}"}" "$width"
        path=$path$value rest=${rest#?}
    done
    path=$path$rest
}

# as_user GID GROUPS COMMAND...
as_user() {
    primary=$1 others=$2 && shift 2
    timeout -s KILL 60 setpriv --reuid="$SLURM_JOB_UID" --regid="$primary" --groups="$others" "$@"
}

# A Prolog is not told the user's groups, one of which may be the only way to a project's folder.
# So this sets $groups to the groups of the folders above $path. With them, `copy` takes only
# the user's own file, under a gid that keeps the user's other processes from tracing it.
find_folder_groups() {
    groups=$gid rest=${path#/} folder='' followed=''
    while [ "${rest#*/}" != "$rest" ]; do
        folder=$(as_user $nobody "$groups" readlink -m -- "$folder/${rest%%/*}") || return
        rest=${rest#*/}
        group=$(as_user $nobody "$groups" stat -c %g -- "$folder") || {
            # A link has led below a folder that is still closed.
            [ "$folder" != "$followed" ] || return
            followed=$folder rest=${folder#/}/$rest folder=''
            continue
        }
        [ "$group" = 0 ] || groups=$groups,$group
    done
}

# save_stream NAME PATTERN
save_stream() {
    expand "$2"
    printf %s "$path" >"$notes/$1"
    as_user "$gid" "$gid" "$0" copy "$path" "$suffix" any && return
    find_folder_groups && as_user $nobody "$groups" "$0" copy "$path" "$suffix" own && return
    # The folder takes no new file, so the copy stays on this host until the Epilog.
    (umask 077 && as_user "$gid" "$gid" cat -- "$path" >"$notes/$1.copy") &&
        chown "$SLURM_JOB_UID" "$notes/$1.copy" && return
    rm -f "$notes/$1.copy"
    : >"$notes/$1.unsaved"
}

save() {
    rm -rf "$notes"
    [ "${SLURM_JOB_RESTART_COUNT:-0}" -gt 0 ] || return 0
    [ "${SLURM_HET_JOB_ID:-$SLURM_JOB_ID}" = "$SLURM_JOB_ID" ] || return 0
    # shellcheck source=slurm_tpu/worker/inside/jobs.sh
    . @KIT@/jobs.sh
    IFS='|' read -r host array task <<END
$(job_fields "$SLURM_JOB_ID" 'BatchHost:|,ArrayJobID:|,ArrayTaskID:')
END
    [ "${host:-$SLURMD_NODENAME}" = "$SLURMD_NODENAME" ] || return 0
    default=slurm-%A_%a.out
    case $task in '' | *[!0-9]*) default=slurm-%j.out array=$SLURM_JOB_ID task=$no_task ;; esac
    gid=${SLURM_JOB_GID:-$SLURM_JOB_UID} suffix=.job$SLURM_JOB_ID-run$SLURM_JOB_RESTART_COUNT
    umask 022
    mkdir -p "$notes"
    echo "$suffix" >"$notes/suffix"
    save_stream stdout "${SLURM_JOB_STDOUT:-$default}"
    [ -z "${SLURM_JOB_STDERR-}" ] || save_stream stderr "$SLURM_JOB_STDERR"
}

# Copies the file to a name beside it, so that the copy outlives this host. A file that is too large
# to copy in 10 s, or to have twice, is renamed instead.
copy() {
    cd -P "${1%/*}/" || return
    file=./${1##*/} kept=./${1##*/}$2
    # A run that was requeued before its script started has left its copy.
    for older in "$file${2%-run*}"-run*; do
        # shellcheck disable=SC3067 # every sh has -O
        if [ -f "$older" ] && [ -O "$older" ] && [ ! -e "$kept" ] &&
            { [ ! -s "$file" ] || { [ -O "$file" ] && cmp -s "$older" "$file"; }; }; then
            mv -fT "$older" "$kept" && return
        fi
    done
    if [ ! -f "$file" ] || [ ! -s "$file" ] || [ -e "$kept" ]; then
        [ "$3" = any ] # with borrowed groups, a missing file must look like another user's
        return
    fi
    exec <"$file"
    # shellcheck disable=SC3067 # every sh has -O
    [ "$3" = any ] || [ -O /dev/stdin ] || return
    timeout 10 cp -nT --preserve=mode /dev/stdin "$kept" || mv -fT "$file" "$kept"
}

# write_back COPY FILE. Under --open-mode=append or JobFileAppend, FILE still begins with COPY.
write_back() {
    [ "${SLURM_OPEN_MODE-}" = t ] || cmp -s -n "$(stat -Lc %s "$1")" "$1" "$2" || cat "$1" >>"$2"
}

restore_stream() {
    [ -e "$notes/$1" ] || return 0
    file=$(cat "$notes/$1" && echo .) && file=${file%.} # a name may end in a newline
    suffix=$(cat "$notes/suffix")
    kept=$file$suffix
    if [ -f "$kept" ]; then
        chmod --reference="$kept" "$file" 2>/dev/null # which a rename would have lost
        write_back "$kept" "$file" && rm -f "$kept" && return
        echo "print @PREFIX@ the earlier $1 is beside its file, in *$suffix"
    elif [ -f "$notes/$1.copy" ]; then
        write_back "$notes/$1.copy" "$file"
    elif [ -e "$notes/$1.unsaved" ] && [ ! -s "$file" ]; then
        echo "print @PREFIX@ any earlier $1 could not be kept; use --open-mode=append"
    fi
}

restore() {
    [ -d "$notes" ] && grep -qsa '\.batch\]' "/proc/$1/cmdline" || return 0
    restore_stream stdout
    restore_stream stderr
    [ -n "${SLURM_OPEN_MODE-}" ] || echo 'export SLURM_OPEN_MODE=a' # for the files of its steps
}

case $1 in
    save) notes=$all_notes/$SLURM_JOB_ID && save ;;
    restore) notes=$all_notes/$3 && restore "$2" ;;
    forget) rm -rf "${all_notes:?}/$SLURM_JOB_ID" ;;
    copy) copy "$2" "$3" "$4" ;;
esac
