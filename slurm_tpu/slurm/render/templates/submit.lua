-- Returns the slice size that a list of partitions shares, or nil and why it shares none.
local function slice_size(list)
  local names = words(list)
  for _, name in ipairs(names) do
    for _, other in ipairs(SLICE[name] and names or {}) do
      if (SLICE[other] or 1) ~= SLICE[name] then
        return nil, string.format(
          "%s and %s hand out different numbers of hosts (%d and %d), so one job cannot list "
            .. "both. List only partitions whose slices are the same size.",
          name, other, SLICE[name], SLICE[other] or 1)
      elseif MIXED[other] then
        return nil, string.format(
          "%s mixes TPU nodes with others, so it cannot be listed with %s.", other, name)
      end
    end
  end
  return SLICE[names[1] or ""] or 1
end

-- Slurm's commands sort and fold the hosts of -w, so each run of slices arrives as one range.
local function names_whole_slices(hostlist, size)
  local ranges = hostlist:match("^[^%[,]+%[([%d,-]+)%]$")
  for _, range in ipairs(words(ranges)) do
    local first, last = range:match("^(%d+)%-(%d+)$")
    if not first or first % size ~= 0 or (last + 1) % size ~= 0 then return false end
  end
  return ranges ~= nil
end

local function spreads(job)
  return math.floor((job.bitflags or 0) / slurm.SPREAD_JOB) % 2 == 1
end

-- Returns how many hosts a new job gets: the fewest whole slices that cover its request.
local function hosts_to_give(job, size)
  if not BLOCKS then return size end
  local least, most = host_count(job)
  local tasks, per_host = task_count(job)
  local for_tasks = tasks and per_host and not most and math.ceil(tasks / per_host) or 0
  return whole_slices(math.max(least or 0, for_tasks, hosts_named(job.req_nodes)), size)
end

-- Returns what to change if a job's -w or -N conflicts with the `hosts` that it gets, or nil.
local function host_objection(job, size, hosts, partition)
  local least, most = host_count(job)
  local named = given(job.req_nodes, "")
  if named and not (names_whole_slices(named, size) and hosts_named(named) == hosts) then
    return BLOCKS and "With -w, name all the hosts of each of the job's slices and no others."
      or "With -w, name all the hosts of one slice and no others."
  elseif least and least > hosts then
    return string.format(
      "For several slices, give each its own component: srun -p %s : -p %s COMMAND "
        .. "(in a batch script, put #SBATCH hetjob between them).", partition, partition)
  elseif most and most < hosts and hosts > size then
    return string.format("Use -N%d or -N%d.", hosts - size, hosts)
  elseif least == 0 or (most and most < hosts) then
    return string.format(
      "Ask for %d nodes: use -N%d, or nodes=%d in submitit, with a task on each.", size, size, size)
  end
end

local function task_objection(job, hosts)
  local _, most = host_count(job)
  local tasks, per_host = task_count(job)
  if tasks and per_host and not most and tasks <= per_host * (hosts - 1) then
    return string.format("Use -N%d --ntasks-per-node=%d, with no -n.", hosts, per_host)
  elseif tasks and tasks < hosts then
    return string.format("Each host needs a task: leave out -n, or use at least -n%d.", hosts)
  elseif tasks and per_host and tasks > per_host * hosts then
    return string.format(
      "With --ntasks-per-node=%d it runs at most -n%d.", per_host, per_host * hosts)
  end
end

local function layout_objection(job, size)
  if job.contiguous == 1 then
    return "Leave out --contiguous, which would split it."
  elseif spreads(job) then
    return "Leave out --spread-job, which would split it."
  elseif ((job.features or "") .. (job.prefer or "")):find("*", 1, true) then
    return "Leave out node counts (FEATURE*N) in constraints, which would split it."
  elseif BLOCKS and (given(given(job.segment_size, slurm.NO_VAL16), 0) or size) ~= size then
    return "Leave out --segment, which is always one slice."
  end
end

-- Returns what to change in a request that would take a part of a slice, or nil.
local function objection(job, size, hosts, partition)
  return host_objection(job, size, hosts, partition) or task_objection(job, hosts)
    or layout_objection(job, size)
end

-- Given --ntasks-per-node and no -N, Slurm's commands count the tasks of a single host. A batch
-- job takes our count instead; srun and salloc would keep their own.
local function count_tasks_on_every_host(job, hosts)
  local _, most = host_count(job)
  local tasks, per_host = task_count(job)
  if job.script and per_host and tasks == per_host and not most then
    job.num_tasks = per_host * hosts
    for _, name in ipairs({ "SLURM_NTASKS", "SLURM_NPROCS" }) do
      if job.environment[name] then job.environment[name] = string.format("%d", per_host * hosts) end
    end
  end
end

local function refuse_split(partition, size, advice)
  local what = BLOCKS and "whole TPU slices" or "one whole TPU slice"
  return refuse(string.format("A job on %s gets %s of %d hosts. %s", partition, what, size, advice))
end

-- Excludes the TPU nodes from a job in a mixed partition, so that it never wakes a TPU.
local function keep_off_tpus(job, partition)
  if lists_any(partition, MIXED) then
    local excluded = given(job.exc_nodes, "")
    job.exc_nodes = excluded and excluded .. "," .. TPU_NODES or TPU_NODES
  end
end

local function keep_slice_whole(job, partition)
  local size, conflict = slice_size(partition)
  if not size then return refuse(conflict) end
  keep_off_tpus(job, partition)
  if size == 1 then return slurm.SUCCESS end
  local hosts = hosts_to_give(job, size)
  count_tasks_on_every_host(job, hosts)
  local advice = objection(job, size, hosts, partition)
  if advice then return refuse_split(partition, size, advice) end
  job.min_nodes, job.max_nodes = hosts, hosts
  if BLOCKS then job.segment_size = size end
  if TOPOLOGY_IS_OPTIONAL then job.req_switch = 1 end
  return slurm.SUCCESS
end

local function keep_slice_whole_on_update(job, record, partition)
  local size, conflict = slice_size(partition)
  if job.partition and not size then return refuse(conflict) end
  if lists_any(job.partition, SLICE) and lists_any(record.partition, MIXED) then
    return refuse("This job is kept off TPU nodes. Cancel it and submit it there.")
  end
  if job.partition or job.exc_nodes then keep_off_tpus(job, partition) end
  if not size or size == 1 then return slurm.SUCCESS end
  local least, hosts = host_count(job), hosts_of(record, size)
  local advice
  if job.partition and slice_size(record.partition) ~= size then
    -- Slurm does not show us the task count or the flags that the job came with.
    advice = "Cancel this job and submit it there."
  elseif (least and least ~= hosts) or (given(job.req_nodes, "") and given(record.nodes, "")) then
    advice = "Its size cannot change."
  else
    advice = objection(job, size, hosts, partition)
  end
  if advice then return refuse_split(partition, size, advice) end
  if least then job.max_nodes = hosts end
  if BLOCKS and job.segment_size == 0 then job.segment_size = size end -- 0 would take it off
  if TOPOLOGY_IS_OPTIONAL and given(job.req_switch, slurm.NO_VAL) then job.req_switch = 1 end
  return slurm.SUCCESS
end

local function guard_submit(job, partitions, uid)
  local named = given(job.partition, "") or reserved_partition(job)
  local result, partition = find_hardware(job, named or default_partition(partitions), named)
  if result == slurm.SUCCESS then result = keep_slice_whole(job, partition) end
  if result == slurm.SUCCESS then partition = skip_full_pools(job, partition) end
  if result == slurm.SUCCESS then result = check_image(job.container, partition, job.user_id) end
  if result == slurm.SUCCESS then result = check_output(job, partition) end
  if result == slurm.SUCCESS then result = share_hosts(job, partition) end
  if result == slurm.SUCCESS then result = take_licenses(job, partition, uid) end
  if result ~= slurm.SUCCESS then return result end
  match_scripts_memory(job, partition, partitions)
  warn_of_hardware(job, partition)
  tell_of_pauses(partition)
  choose_step_manager(job, partition)
  return result
end

local function guard_modify(job, record, partitions)
  local partition = job.partition or record.partition
  if partition == "" then partition = reserved_partition(job) or default_partition(partitions) end
  local result = keep_slice_whole_on_update(job, record, partition)
  if result == slurm.SUCCESS then result = keep_share_on_update(job, record, partition) end
  if result == slurm.SUCCESS and job.partition then
    result = check_image(record.container, partition, record.user_id)
  end
  if result == slurm.SUCCESS then result = check_output_on_update(job, record, partition) end
  if result == slurm.SUCCESS then result = keep_licenses(job, record, partition) end
  return result
end

-- The site's function goes first, as it may choose the partition. If it raises an error, we log
-- that and go on as Slurm would, but the guard still checks the job.
local function after(site_function, guard)
  return function(...)
    if site_function then
      local ran, result = pcall(site_function, ...)
      if not ran then
        slurm.log_error("job_submit.lua: %s", tostring(result))
      elseif (tonumber(result) or slurm.SUCCESS) ~= slurm.SUCCESS then
        return result
      end
    end
    return guard(...)
  end
end

slurm_job_submit = after(slurm_job_submit, guard_submit)
slurm_job_modify = after(slurm_job_modify, guard_modify)
