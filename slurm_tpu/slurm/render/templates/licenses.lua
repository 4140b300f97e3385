local MOST_HOSTS = 65536 -- that Slurm allows
local TASK_FIELDS = {
  num_tasks = slurm.NO_VAL,
  min_cpus = slurm.NO_VAL,
  ntasks_per_node = slurm.NO_VAL16,
  cpus_per_task = slurm.NO_VAL16,
}

-- Returns one entry of POOLED for a list of partitions, or nil unless all take the same licenses.
local function pooled(list)
  local all
  for _, name in ipairs(words(list)) do
    local one = POOLED[name]
    all = all or one
    if not one or one.licenses ~= all.licenses then return nil end
    all = {
      licenses = one.licenses,
      slice = SLICE[name],
      hosts = math.max(all.hosts, one.hosts),
      chips = math.max(all.chips, one.chips),
      cpus = math.min(all.cpus, one.cpus),
    }
  end
  return all
end

-- Returns the license with the lowest count among those that a pooled partition's jobs take.
local function scarcest(entry)
  local found
  for _, name in ipairs(words(entry.licenses)) do
    if not found or LICENSES[name].count < found.count then found = LICENSES[name] end
  end
  return found
end

-- Returns the items of a request that name the site's licenses, and its highest count of ours.
local function split_licenses(text)
  local others, chips = {}, nil
  for item in (text or ""):gmatch("[^@LICENSE_SEPARATORS@]+") do
    if LICENSES[item:match("^[^@LICENSE_COUNT_MARKS@]*")] then
      chips = math.max(chips or 0, tonumber(item:match("[@LICENSE_COUNT_MARKS@](%d+)$") or 1))
    else
      others[#others + 1] = item
    end
  end
  return others, chips
end

-- Asks for `chips` of each of our licenses in `names`, and for the others that `text` asks for.
local function set_licenses(job, text, names, chips)
  local items, named = split_licenses(text)
  if not names and not named then return slurm.SUCCESS end
  if (text or ""):find("|", 1, true) then
    return refuse(
      "Slurm cannot join a choice of licenses (A|B) to those that stand for a pool's chips. "
        .. "Name the licenses that the job needs, with commas.", slurm.ESLURM_INVALID_LICENSES)
  end
  for _, name in ipairs(words(names)) do
    items[#items + 1] = string.format("%s:%d", name, chips)
  end
  job.licenses = table.concat(items, ",")
  return slurm.SUCCESS
end

-- Returns the fewest hosts that hold a job's tasks, which is what Slurm gives a job with no -N.
local function hosts_for_tasks(job, entry)
  local tasks, per_host = task_count(job)
  local per_task = given(given(job.cpus_per_task, slurm.NO_VAL16), 0) or 1
  local usable_cpus = math.max(per_task, entry.cpus - entry.cpus % per_task)
  local by_cpus = math.ceil((given(job.min_cpus, slurm.NO_VAL) or 1) / usable_cpus)
  return math.max(by_cpus, tasks and per_host and math.ceil(tasks / per_host) or 1)
end

-- Returns the most hosts that a job may get. A range of -N is cut down to what the pool holds.
local function fit_hosts(job, entry)
  local least, most = host_count(job)
  local needed = math.max(least or 1, hosts_for_tasks(job, entry))
  if not most then return math.min(MOST_HOSTS, math.max(needed, hosts_named(job.req_nodes))) end
  local room = math.min(entry.hosts, math.floor(scarcest(entry).count / entry.chips))
  local hosts = math.min(MOST_HOSTS, most, math.max(needed, room))
  if hosts < most then job.max_nodes = hosts end
  return hosts
end

local function refuse_oversize(chips, license)
  local static = license.pool_chips - license.count
  return refuse(string.format(
    "This job needs %d chips, and the pool %s has %d%s. Ask for fewer hosts or smaller slices, "
      .. "or ask an admin to raise pools.%s.chips.",
    chips, license.pool, license.pool_chips,
    static > 0 and string.format(", of which static slices keep %d", static) or "", license.pool))
end

-- The heterogeneous job that each user is submitting. Slurm shows us its components one by one.
local het_jobs = {}

-- Returns the chips of this component and the components before it, by license.
local function chips_so_far(job, uid, entry, chips)
  local offset, het_job = given(job.het_job_offset, slurm.NO_VAL), het_jobs[uid or 0]
  if not het_job or offset ~= het_job.next_offset then het_job = { chips = {} } end
  if offset then het_job.next_offset, het_jobs[uid or 0] = offset + 1, het_job end
  for _, name in ipairs(words(entry and entry.licenses)) do
    het_job.chips[name] = (het_job.chips[name] or 0) + chips
  end
  return het_job.chips
end

local function may_hold_licenses(job)
  return not HET_LEADER_HOLDS_LICENSES or (given(job.het_job_offset, slurm.NO_VAL) or 0) == 0
end

-- Returns the chips of a pool that could be had when slurm-tpu last looked. slurm.jobs cannot say:
-- it lags by up to a second, in which it points at jobs that slurmctld has freed.
local function available_chips(pool)
  local file = io.open(POOL_CHIPS_FILE)
  local text = file and file:read("*a") or ""
  if file then file:close() end
  for name, chips in text:gmatch("(%S+) (%d+)") do
    if name == pool then return tonumber(chips) end
  end
  return math.huge
end

-- Returns the job's partitions, without those whose pool is full if the job cannot be requeued.
-- A job that may also run outside a pool takes no licenses, so Slurm would start it there.
local function skip_full_pools(job, list)
  local names, kept = words(list), {}
  if #names < 2 or pooled(list) or (job.script and job.requeue ~= 0) then return list end
  for _, name in ipairs(names) do
    local entry = POOLED[name]
    local hosts = entry and math.max(host_count(job) or 1, hosts_for_tasks(job, entry))
    if not entry or hosts * entry.chips <= available_chips(scarcest(entry).pool) then
      kept[#kept + 1] = name
    end
  end
  if #kept == #names then return list end
  job.partition = #kept > 0 and table.concat(kept, ",") or names[1]
  tell(string.format("A pool is full, so this job asks only for %s.", job.partition))
  return job.partition
end

local function take_licenses(job, partition, uid)
  local entry = pooled(partition)
  local chips = entry and (shares_a_host(job, partition) and 1 or fit_hosts(job, entry) * entry.chips)
  for name, total in pairs(chips_so_far(job, uid, entry, chips)) do
    if total > LICENSES[name].count then return refuse_oversize(total, LICENSES[name]) end
  end
  local names = entry and may_hold_licenses(job) and entry.licenses or nil
  local _, named = split_licenses(job.licenses)
  if named and not (names and named == chips) then
    tell("A pool's licenses follow the job's chips, so those that you named are left out.")
  end
  return set_licenses(job, job.licenses, names, chips)
end

local function changes_tasks(job)
  for field, unset in pairs(TASK_FIELDS) do
    if given(job[field], unset) then return true end
  end
  return given(job.req_nodes, "") ~= nil
end

-- Returns the hosts that a job's licenses cover, or more if it moves to hosts with fewer CPUs.
local function hosts_held(record, entry)
  local before, _, held = pooled(record.partition), split_licenses(record.licenses)
  if not held then return record.min_nodes or 1 end
  local hosts = math.ceil(held / before.chips) * math.ceil(before.cpus / entry.cpus)
  return math.min(hosts, given(record.max_nodes, 0) or hosts)
end

-- Returns the most hosts that a job may get after an update, or nil if Slurm shows us too little.
local function hosts_after_update(job, record, entry)
  local least, most = host_count(job)
  if entry.slice > 1 then return hosts_of(record, entry.slice) end
  if least then
    job.max_nodes = most or math.max(least, 1)
    return fit_hosts(job, entry)
  end
  if not changes_tasks(job) then return hosts_held(record, entry) end
end

local function keep_pending_licenses(job, record, entry)
  if shares_a_host(record, record.partition) then
    return set_licenses(job, job.licenses or record.licenses, entry.licenses, 1)
  end
  local hosts = hosts_after_update(job, record, entry)
  if not hosts then
    return refuse("This job takes chips of a pool, so give NumNodes along with that change.")
  end
  local chips = math.max(hosts, 1) * entry.chips
  if chips > scarcest(entry).count then return refuse_oversize(chips, scarcest(entry)) end
  local names = may_hold_licenses(record) and entry.licenses or nil
  return set_licenses(job, job.licenses or record.licenses, names, chips)
end

local function is_pending(record)
  return record.job_state % 256 == 0 -- the higher bits are flags
end

-- Keeps an updated job's licenses equal to its chips. The job must stay in its pool, because Lua
-- can neither clear a job's licenses nor see its task count.
local function keep_licenses(job, record, partition)
  local entry, before = pooled(partition), pooled(record.partition)
  local _, held = split_licenses(record.licenses)
  if (entry and entry.licenses) ~= (before and before.licenses) then
    return refuse("A job cannot move into or out of a pool. Cancel it and submit it there.")
  elseif not entry and select(2, split_licenses(job.licenses)) then
    return refuse("This job takes no chips of a pool.", slurm.ESLURM_INVALID_LICENSES)
  elseif not entry then
    return slurm.SUCCESS
  elseif not is_pending(record) then
    if not job.licenses then return slurm.SUCCESS end
    return set_licenses(job, job.licenses, held and entry.licenses, held)
  elseif job.licenses or job.partition or host_count(job) or changes_tasks(job) then
    return keep_pending_licenses(job, record, entry)
  end
  return slurm.SUCCESS
end
