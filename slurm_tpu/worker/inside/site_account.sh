#!/bin/sh
# Gives a job's user the account and the groups that the user has on the controller.
#
# slurmctld signs them into the job's credential, but only a slurmstepd shows that, and none runs
# until the Prolog has ended. So the Prolog adds a provisional account, and leaves a process that
# waits for the job's first task.
#
# scontrol prints the credentials of all steps on the host. Some users may write their own gecos,
# which can pose as more lines but cannot hide a true one. So a line counts only if no other line
# contradicts it.
#
# usage: site_account.sh expect           as root, in the Prolog
#        site_account.sh learn            as root, for `expect`
#        site_account.sh await JOB        as the user, in the TaskProlog
#        site_account.sh release          as root, in the Epilog
set -u

kit=@KIT@
waiting=/run/slurm/accounts # a FIFO for each job whose account is provisional
read -r PATH <@PATH_FILE@
export PATH
# shellcheck source=slurm_tpu/worker/inside/accounts.sh
. $kit/accounts.sh
# shellcheck source=slurm_tpu/worker/inside/sharing.sh
. $kit/sharing.sh

# Sets $gecos and $home to what this host last knew of the user.
recall() {
    while IFS=: read -r name _ uid _ gecos home _; do
        [ "$name:$uid" != "$SLURM_JOB_USER:$SLURM_JOB_UID" ] || return 0
    done </etc/passwd
    gecos='' home=/home/$SLURM_JOB_USER
}

# write_account SHELL
write_account() {
    put_first /etc/passwd "$SLURM_JOB_USER" \
        "$SLURM_JOB_USER:*:$SLURM_JOB_UID:$SLURM_JOB_GID:$gecos:$home:$1"
}

expect() {
    [ "$SLURM_JOB_UID" != 0 ] || return 0 # root's account is the image's
    add_account "$SLURM_JOB_USER" "$SLURM_JOB_UID" "$SLURM_JOB_GID" "/home/$SLURM_JOB_USER"
    mkdir -p $waiting
    rm -f "$waiting/$SLURM_JOB_ID"
    mkfifo -m 600 "$waiting/$SLURM_JOB_ID" && chown "$SLURM_JOB_UID" "$waiting/$SLURM_JOB_ID" || return
    # Slurm kills the Prolog's process group, and waits for whatever holds its output.
    # shellcheck disable=SC2016 # for that shell to expand
    if setsid sh -c '"$0" learn &' "$0" 3<>"$waiting/$SLURM_JOB_ID" >/dev/null 2>&1; then
        others_have_chips "$SLURM_JOB_ID" && return # whose user is the same
        recall
        write_account $kit/login.sh
    else
        rm -f "$waiting/$SLURM_JOB_ID"
    fi
}

# take_account LINES: sets $gecos, $home and $shell. A gecos may hold colons.
take_account() {
    entry=$(printf '%s\n' "$1" | while IFS= read -r line; do
        case $line in
            "$SLURM_JOB_USER:"?":$SLURM_JOB_UID:$SLURM_JOB_GID:"*) printf '%s\n' "$line" ;;
        esac
    done | sort -u)
    case $entry in *"$newline"*) return ;; *:*:*:*:*:/*:*) ;; *) return ;; esac
    shell=${entry##*:} rest=${entry%:*}
    home=${rest##*:} rest=${rest%:*}
    gecos=$(printf %s "${rest#*:*:*:*:}" | tr : ' ')
}

# groups_of PID: prints the process's groups, if it is the user's.
groups_of() {
    case $1 in '' | *[!0-9]*) return ;; esac
    while read -r key values; do
        case $key in
            Uid:) [ "${values%%[!0-9]*}" = "$SLURM_JOB_UID" ] || return ;;
            Groups:) echo "$values" ;;
        esac
    done <"/proc/$1/status"
}

# write_groups LINES GIDS: replaces the user's lines in /etc/group, where a group may have a line for
# each member. A group counts only if it is among the GIDS, which the kernel shows.
write_groups() {
    names=$(printf '%s\n' "$1" | while IFS=: read -r name _ gid member; do
        case $gid in '' | *[!0-9]*) continue ;; esac
        case $member in *:*) continue ;; esac # the line is an account's
        case " $2 " in *" $gid "*) printf ':%s:%s\n' "$gid" "$name" ;; esac
    done | sort -u)
    groups=$(
        printf '%s\n' "$names" | while IFS=: read -r _ gid name; do
            case $name in '' | nobody) continue ;; esac # Slurm's word for a group that has no name
            case $names in *":$gid:"*":$gid:"*) continue ;; esac
            printf '%s:*:%s:%s\n' "$name" "$gid" "$SLURM_JOB_USER"
        done
        while IFS= read -r line || [ -n "$line" ]; do
            case $line in *:\*:*:"$SLURM_JOB_USER") ;; *) printf '%s\n' "$line" ;; esac
        done </etc/group
    )
    [ "$groups" = "$(cat /etc/group)" ] || printf '%s\n' "$groups" >/etc/group
}

learn() {
    read -r task <&3
    [ "$task" != ended ] || exit 0
    lines=$(scontrol getent "$SLURMD_NODENAME") shell=''
    lock_shared_host
    recall
    take_account "$lines"
    write_groups "$lines" "$(groups_of "$task")"
    for shell in "$shell" /bin/bash /bin/sh; do [ ! -x "$shell" ] || break; done
    write_account "$shell"
    rm -f "$waiting/$SLURM_JOB_ID"
}

# tell JOB WORD: never blocks, since it opens the FIFO for reading too.
tell() {
    [ -p "$waiting/$1" ] && { echo "$2" 1<>"$waiting/$1"; } 2>/dev/null
}

await() {
    tell "$1" $$ || return 0
    patience=1500 # fiftieths of a second
    while [ -p "$waiting/$1" ]; do
        [ $((patience -= 1)) -gt 0 ] || { echo "print @PREFIX@ your account did not load" && break; }
        sleep 0.02
    done
}

newline='
'
umask 022
case $1 in
    expect) expect ;;
    learn) learn ;;
    await) await "$2" ;;
    release) tell "$SLURM_JOB_ID" ended && rm -f "$waiting/$SLURM_JOB_ID" ;;
esac
