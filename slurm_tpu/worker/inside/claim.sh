#!/bin/sh
# Runs as root, in the Prolog of a shared host, which holds the lock. Claims one chip for the job,
# or the whole host. task_prolog.sh refuses the tasks of a job that has no claim.
set -u

# shellcheck source=slurm_tpu/worker/inside/jobs.sh
. @KIT@/jobs.sh
# shellcheck source=slurm_tpu/worker/inside/sharing.sh
. @KIT@/sharing.sh

claim() {
    echo "$SLURM_JOB_ID" >@CLAIMS@/.new && mv @CLAIMS@/.new "@CLAIMS@/$1"
}

claim_a_free_chip() {
    for chip in @KIT@/chips/[0-9]; do
        [ -e "@CLAIMS@/${chip##*/}" ] || { claim "${chip##*/}" && return; }
    done
    return 1
}

# No claim takes the place of another, as a job can come from a partition that the guard lacks.
claim_what_it_asked_for() {
    [ ! -e @CLAIMS@/all ] || return
    if printf '%s\n' "$request" | grep -qE '@ONE_CHIP@'; then
        claim_a_free_chip
    else
        ! others_have_chips "$SLURM_JOB_ID" && claim all
    fi
}

# A claim outlives its job only if Slurm never ran the job's Epilog here.
drop_stale_claims() {
    here=$(squeue --all --noheader --nodelist="$SLURMD_NODENAME" --format=%A) || return
    for file in @CLAIMS@/*; do
        printf '%s\n' "$here" | grep -qxF -f "$file" || rm -f "$file"
    done
}

find_claim "$SLURM_JOB_ID" && exit 0
patience=5
until request=$(job_fields "$SLURM_JOB_ID" tres-per-node:) && [ -n "$request" ]; do
    [ $((patience -= 1)) -gt 0 ] || exit 1
    sleep 1
done
claim_what_it_asked_for || { drop_stale_claims && claim_what_it_asked_for; }
