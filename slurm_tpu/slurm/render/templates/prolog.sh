# shellcheck shell=bash disable=SC2154 # render puts the site's values above
# slurmctld looks for jobs whose nodes have booted only every 30 s, and when a PrologSlurmctld
# ends. So this script ends when its job's nodes have booted. Ending early is always safe: it costs
# the job at most those 30 s.
#
# Each waiting job leaves a ticket in $room. One job, the leader, asks Slurm for all of them, and
# removes the tickets of the jobs that may go. The others start no process while they wait.
#
# squeue must always name exactly one job. With any other filter, slurmctld sends its whole queue.
#
# Before Slurm 24.11 this is the EpilogSlurmctld too: see wait_for_the_nodes.

on_a_tpu() {
  local prefix
  for prefix in "${prefixes[@]}"; do
    [[ ,${SLURM_JOB_NODELIST-} == *,"$prefix"[0-9\[]* ]] && return 0
  done
  return 1
}

# Runs one of Slurm's commands. slurmctld does not tell this script where its slurm.conf is.
ask() {
  [[ ! -r $slurm_conf ]] || export SLURM_CONF=$slurm_conf
  timeout -s KILL "$answer_timeout" "$bin_dir/$1" "${@:2}" 9>&-
}

# Makes the keys of $booting the nodes that are allocated and still booting. $expanded is their
# hostlist, which is expanded only when it has changed.
find_booting_nodes() {
  local states nodes node state found=
  states=$(ask sinfo --all --noheader --states=allocated,mixed \
    --Format='NodeList:|,StateComplete:') || states=
  while IFS='|' read -r nodes state; do
    state=State=${state^^} # as scontrol shows it
    case $state in @BOOTING_PATTERN@) found+=${found:+,}$nodes ;; esac
  done <<<"$states"
  [[ $found != "$expanded" ]] || return
  booting=() expanded=
  [[ -n $found ]] && nodes=$(ask scontrol show hostnames "$found") || return
  for node in $nodes; do booting[$node]=1; done
  expanded=$found
}

# is_configuring TICKET: succeeds if the ticket's job still waits for the ticket's nodes.
is_configuring() {
  local job nodelist answer
  read -r job nodelist _ <"$1" || return
  answer=$(ask squeue --all --noheader --states=configuring --jobs="$job" --format='%A %N')
  [[ $'\n'$answer$'\n' == *$'\n'"$job $nodelist"$'\n'* ]]
}

# Removes the tickets that have no booting node. The tickets are listed before Slurm is asked, so
# that none is judged by an answer older than itself.
#
# A job that is cancelled or requeued frees its nodes, which ends its wait too, unless another job
# takes them at once. For that case, every fourth round also asks about one job, in turn.
release_the_ready() {
  local tickets=("$room"/job.*) each node
  local -a fields ready=() waiting=()
  find_booting_nodes
  for each in "${tickets[@]}"; do
    read -r -a fields <"$each" || continue
    for node in "${fields[@]:2}"; do
      [[ -n ${booting[$node]-} ]] && waiting+=("$each") && continue 2
    done
    ready+=("$each")
  done
  ((${#ready[@]} == 0)) || rm -f -- "${ready[@]}"
  ((${#waiting[@]} > 0 && round++ % 4 == 0)) || return
  each=${waiting[round / 4 % ${#waiting[@]}]}
  is_configuring "$each" || rm -f -- "$each"
}

# Tries to become the leader, if the last leader has stopped writing the time in each round.
take_the_lead() {
  ((SECONDS > listened)) || return
  listened=$SECONDS
  local now heard=0
  printf -v now '%(%s)T' -1
  read -r heard <"$room/heartbeat"
  ((now - 10#0${heard//[^0-9]/} > 2)) && flock --nonblock 9
}

wait_for_the_slice() {
  local ticket=$room/job.$SLURM_JOB_ID.$$ leading='' listened=-1 round=0 expanded='' nodes
  local -A booting=()
  nodes=$(ask scontrol show hostnames "$SLURM_JOB_NODELIST") || return
  mkdir -p -- "$room" || return
  chmod 700 -- "$room" # the tickets name jobs, which PrivateData may hide
  [[ -p $room/silence ]] || mkfifo -- "$room/silence"
  [[ -p $room/silence ]] || return
  exec 8<>"$room/silence" 9>>"$room/lock" || return
  rm -f -- "$room/job.$SLURM_JOB_ID".* # ends any wait from before a requeue
  printf '%s %s %s\n' "$SLURM_JOB_ID" "$SLURM_JOB_NODELIST" "${nodes//$'\n'/ }" >"$ticket" || return
  while [[ -e $ticket ]] && ((SECONDS < patience)); do
    if [[ -n $leading ]] || take_the_lead; then
      leading=yes
      printf '%(%s)T\n' -1 1<>"$room/heartbeat"
      release_the_ready
      [[ -e $ticket ]] && read -r -t 0.5 -u 8
    else
      read -r -t 0.25 -u 8
    fi
  done
  [[ -z $leading ]] || printf '%010d\n' 0 1<>"$room/heartbeat"
  [[ ! -e $ticket ]] || rm -f -- "$ticket"
}

# Waits until a requeued job has no node left.
# When the last node of a requeued job is set DOWN, Slurm keeps the job's GRES allocation, and its
# next run then leaves chips in use for good. An EpilogSlurmctld that ends after that clears it.
# No other job waits: before 23.11, a reconfigure while this runs makes Slurm take the nodes for
# busy after each later job, until the reconciler has them register again.
wait_for_the_nodes() {
  local answer
  while ((SECONDS < epilog_patience)); do
    answer=$(ask squeue --all --noheader --states=completing --jobs="$SLURM_JOB_ID" \
      --Format=JobID:=,RestartCnt:=,NodeList:) || return
    [[ $'\n'$answer =~ $'\n'$SLURM_JOB_ID=[1-9][0-9]*=[[:alnum:]] ]] || return
    sleep $((SECONDS < 5 ? 0 : 1)).3
  done
}

# Each wait is in a subshell, so that no error of ours, even a fatal one, can fail the job.
status=0
if [[ ${SLURM_SCRIPT_CONTEXT-} == epilog_slurmctld ]]; then
  [[ -z $site_epilog ]] || "$site_epilog" "$@" || status=$?
  on_a_tpu && (PATH=/usr/bin:/bin wait_for_the_nodes) </dev/null >/dev/null 2>&1
else
  [[ -z $site_prolog ]] || "$site_prolog" "$@" || exit
  on_a_tpu && (PATH=/usr/bin:/bin wait_for_the_slice) </dev/null >/dev/null 2>&1
fi
exit $status
