#!/bin/sh
# Replaces the HealthCheckProgram that slurm.conf names. Runs the site's program at its own path, in
# a mount namespace where health_scontrol.sh stands in for scontrol.

# A site may name the same program as a prolog or an epilog.
# shellcheck source=/dev/null
[ -z "${SLURM_JOB_ID-}" ] || . @KIT@/hook.sh

set -eu
kit=@KIT@
read -r PATH <@PATH_FILE@
export PATH
[ "${1-}" = --unshared ] || exec unshare --mount "$0" --unshared "$@"
shift

scontrol=$(command -v scontrol)
read -r site_scontrol <$kit/site_scontrol
: >>@PRIVATE@/scontrol
mount --bind "$scontrol" @PRIVATE@/scontrol
mount --bind $kit/health_scontrol.sh "$scontrol"
# The site's own scontrol may be on a share.
[ ! -e "$site_scontrol" ] || mount --bind $kit/health_scontrol.sh "$site_scontrol"
mount --bind "$kit/site$0" "$0"
exec "$0" "$@"
