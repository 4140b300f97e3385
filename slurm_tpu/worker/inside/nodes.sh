# shellcheck shell=sh
# Looking up nodes. scontrol's line for a node also has free text, such as a Reason that quotes a
# job's boot report, so no script searches the whole line.

# field KEY LINE: sets $value to the first word after the first KEY=, which is before any free text.
field() {
    value=" $2"
    value=${value#*" $1="}
    value=${value%% *}
}

# describe_nodes HOSTLIST: prints "NAME ADDRESS State=STATE ZONE" for each node. The controller
# writes a TPU node's zone into its Extra field. Until then ZONE is "unknown", and it is empty for
# the site's own nodes. Fails if Slurm does not answer.
describe_nodes() (
    lines=$(scontrol --oneliner show node "$1") || exit
    printf '%s\n' "$lines" | while read -r line; do
        case $line in NodeName=*' Gres='*' State='*) ;; *) continue ;; esac
        field NodeName "$line" && name=$value
        field NodeAddr "$line" && address=$value
        field State "$line" && state=$value
        zone=${line##*' Extra=@ZONE_OPENING@'}
        zone=${zone%%\"*}
        case $zone in '' | *[!a-z0-9-]*) zone=unknown ;; esac
        field Gres "$line"
        case ,$value in *,@TPU@:*) ;; *) zone='' ;; esac
        printf '%s %s State=%s %s\n' "$name" "$address" "$state" "$zone"
    done
)
