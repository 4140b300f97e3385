#!/bin/bash
# One boot of a TPU's host: munged, a configless slurmd, and the worker's boot reports.
set -u
node=$1 worker=$2 controller=$3 metadata_server=$4 munge_key=$5 names=$6 pull_error=$7

report() {
    local body="{\"worker\": $worker, \"at\": $EPOCHSECONDS, \"stage\": \"$1\", \"error\": \"$2\"}"
    {
        printf '%s\r\n' 'PUT /computeMetadata/v1/instance/guest-attributes/slurm-tpu/boot HTTP/1.0' \
            'Metadata-Flavor: Google' "Content-Length: ${#body}" '' >&3
        printf %s "$body" >&3
        cat <&3 >/dev/null
    } 3<>"/dev/tcp/${metadata_server/://}"
}

has_configuration() {
    [[ -L /run/slurm/conf ]]
}

report_when_configured() {
    until has_configuration; do sleep 0.5; done
    report "done" ""
}

echo "$(date +%FT%T.%3N) power on"
report pull "$pull_error"
[[ -z $pull_error ]] || exit 1

# Of the controller's own folders, a host keeps only /home and /var/log.
for folder in /etc/slurm /var/spool /run; do
    mount -t tmpfs -o mode=755 tmpfs $folder
done
mount --bind "$names" /etc/hosts
mkdir /run/slurm /run/munge
munged --force --key-file="$munge_key" --seed-file=/run/munge/seed --pid-file=/run/munge/pid \
    --log-file=/run/munge/log

report_when_configured &
# As in the worker's entrypoint, only the first slurmd of a boot gets -b.
while :; do
    if has_configuration; then set --; else set -- -b; fi
    slurmd -D -N "$node" --conf-server "$controller" -L "/var/log/slurm/slurmd-$node.log" "$@"
    sleep 1
done
