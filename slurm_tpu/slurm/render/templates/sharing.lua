local WHOLE_HOST, ONE_USERS_HOST = 0, 2 -- job.shared for --exclusive and for --exclusive=user

-- Returns the hosts that jobs may share, among the nodesets of a list of partitions.
local function shared_hosts(list)
  local found = {}
  for _, name in ipairs(words(list)) do
    for _, nodeset in ipairs(words(NODESETS[name])) do
      if HOSTS[nodeset].cpus_a_chip then found[#found + 1] = HOSTS[nodeset] end
    end
  end
  return found
end

-- Returns whether a job can have a single chip in each of the partitions.
local function all_give_one_chip(list)
  for _, name in ipairs(words(list)) do
    if not ONE_CHIP[name] then return false end
  end
  return true
end

local function has_one_chip(job)
  return chips_a_host(job) == 1
end

-- Returns whether a job that `share_hosts` has admitted to those partitions has one chip of a host.
local function shares_a_host(job, list)
  return has_one_chip(job) and #shared_hosts(list) > 0
end

-- Takes out each item of --gres=tpu that `keeps` turns down. Hosts and the controller take a job
-- to have one chip if any item says so, though for Slurm only the last counts.
local function keep_chip_request(job, keeps)
  local kept = {}
  for _, item in ipairs(words(job.tres_per_node)) do
    if not chips_a_host({ tres_per_node = item }) or keeps(item) then kept[#kept + 1] = item end
  end
  job.tres_per_node = table.concat(kept, ",")
end

-- Returns the CPUs and the memory that go with one chip on any of the hosts.
local function share_of_a_chip(hosts)
  local cpus, memory = math.huge, math.huge
  for _, host in ipairs(hosts) do
    cpus, memory = math.min(cpus, host.cpus_a_chip), math.min(memory, host.memory_a_chip)
  end
  return cpus, memory
end

local function tasks_on_one_host(job)
  local in_all, per_host = task_count(job)
  return math.max(1, in_all or per_host or 1)
end

-- Refuses more than a chip's share. Such a job would keep chips idle that it does not pay for, and
-- smaller jobs would overtake it for ever.
local function keep_to_share(job, hosts)
  local cpus, memory = share_of_a_chip(hosts)
  local per_task = given(job.cpus_per_task, slurm.NO_VAL16) or 1
  local asked = math.max(per_task * tasks_on_one_host(job), given(job.pn_min_cpus, slurm.NO_VAL16) or 1)
  local per_cpu = given(job.min_mem_per_cpu, slurm.NO_VAL64)
  local megabytes = given(job.min_mem_per_node, slurm.NO_VAL64) or (per_cpu or 1) * asked
  if asked <= cpus and megabytes > 0 and megabytes <= memory then return slurm.SUCCESS end
  return refuse(string.format(
    "A job with one chip gets %d CPUs and %dM of memory at most. Leave out -c and --mem to get "
      .. "that, or use --gres=@TPU@:%d for the whole host.", cpus, memory, hosts[1].chips))
end

-- Gives a job one chip's part of the CPUs and the memory, unless it has asked for less.
local function give_one_chip(job, hosts)
  if given(job.het_job_offset, slurm.NO_VAL) or (host_count(job) or 1) > 1
    or hosts_named(job.req_nodes) > 1 then
    return refuse("A job with one chip has one host and one component. Use -N1, or leave out "
      .. "--gres to get whole hosts.")
  end
  local cpus, memory = share_of_a_chip(hosts)
  if not given(job.cpus_per_task, slurm.NO_VAL16) then
    local tasks = tasks_on_one_host(job)
    cpus = math.max(cpus, given(job.pn_min_cpus, slurm.NO_VAL16) or 1)
    job.cpus_per_task = math.max(1, math.floor(cpus / tasks))
    job.pn_min_cpus, job.min_cpus = job.cpus_per_task * tasks, job.cpus_per_task * tasks
  end
  if not (given(job.min_mem_per_node, slurm.NO_VAL64) or given(job.min_mem_per_cpu, slurm.NO_VAL64))
  then
    job.min_mem_per_node = memory
  end
  job.min_nodes, job.max_nodes, job.shared = 1, 1, ONE_USERS_HOST
  keep_chip_request(job, function(item) return has_one_chip({ tres_per_node = item }) end)
  return keep_to_share(job, hosts)
end

-- Slurm gives an exclusive job all of a host's GRES, so it needs no request.
local function give_whole_hosts(job, list)
  for _, name in ipairs(job.shared ~= WHOLE_HOST and words(list) or {}) do
    if WITHOUT_TPUS[name] then
      tell(string.format("This job may run on a whole TPU host, so it gets whole nodes in %s too.", name))
    end
  end
  job.shared = WHOLE_HOST
  keep_chip_request(job, function(item) return not has_one_chip({ tres_per_node = item }) end)
end

-- Tells a job that has asked for a part of each host that it gets the whole.
local function tell_of_unasked_chips(job, list)
  local asked = chips_a_host(job)
  for _, name in ipairs(asked and words(list) or {}) do
    local host = HOSTS[words(NODESETS[name])[1]]
    if host and host.chips and asked < host.chips then
      local instead = job.shared ~= WHOLE_HOST and ways_to_get(asked * SLICE[name])
      return tell(string.format(
        "This job asks for %d of a host's %d chips. On %s it gets the whole %s, and pays for all "
          .. "%d chips.%s", asked, host.chips, name, host.type, host.chips * SLICE[name],
        instead and string.format(" To pay for less, use %s.", instead) or ""))
    end
  end
end

-- Gives a job on hosts that can be shared either one chip, beside only its owner's jobs, or
-- whole hosts.
local function share_hosts(job, list)
  local hosts = shared_hosts(list)
  if #hosts > 0 and has_one_chip(job) and all_give_one_chip(list) and job.shared ~= WHOLE_HOST then
    return give_one_chip(job, hosts)
  end
  tell_of_unasked_chips(job, list)
  if #hosts > 0 then give_whole_hosts(job, list) end
  return slurm.SUCCESS
end

-- Refuses an update that would change how much of a host a job has, or who may be beside it.
local function keep_share_on_update(job, record, list)
  local before, after = #shared_hosts(record.partition) > 0, #shared_hosts(list) > 0
  if not (before or after) then return slurm.SUCCESS end
  local least, most = host_count(job)
  local spreads_out = math.max(least or 1, most or 1, hosts_named(job.req_nodes)) > 1
  if job.tres_per_node or given(job.shared, slurm.NO_VAL16) or not before
    or (has_one_chip(record) and (spreads_out or not all_give_one_chip(list))) then
    return refuse("A job's share of a TPU host cannot change. Cancel it and submit it again.")
  end
  return after and has_one_chip(record) and keep_to_share(job, shared_hosts(list)) or slurm.SUCCESS
end
