# shellcheck shell=sh
# Who has which chip of a shared host. Slurm only counts chips, so the Prolog picks one for each job.
#
# A file in @CLAIMS@ holds a job's id. Its name is a chip's index, or "all".
#
# Our own variables start with an underscore, as a task's whole environment may be here too.

is_shared_host() {
    [ -d @KIT@/chips ]
}

# find_claim JOB: sets $_chip to the name of the job's claim, and fails if it has none.
find_claim() {
    for _chip in @CLAIMS@/*; do
        read -r _claimant 2>/dev/null <"$_chip" || continue
        [ "$_claimant" = "$1" ] && _chip=${_chip##*/} && return 0
    done
    _chip=''
    return 1
}

# has_one_chip JOB: also sets $_chip.
has_one_chip() {
    find_claim "$1" && [ "$_chip" != all ]
}

# others_have_chips JOB
others_have_chips() {
    for _claim in @CLAIMS@/[0-9]*; do
        read -r _claimant 2>/dev/null <"$_claim" && [ "$_claimant" != "$1" ] && return 0
    done
    return 1
}

# Keeps the hooks of other jobs waiting, until this script ends or closes descriptor 9.
lock_shared_host() {
    ! is_shared_host || { exec 9>>@PRIVATE@/sharing.lock && flock 9; }
}

# notice_file JOB: prints the file in which the job gets its notice of a preemption.
notice_file() {
    if has_one_chip "$1"; then _suffix=.$1; else _suffix=''; fi
    echo "@NOTICES@/@RELAYED_NOTICE@$_suffix"
}
