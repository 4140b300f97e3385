-- Slurm admits a job when this script raises an error, so nothing below may raise one.

-- Returns the value, or nil if it is Slurm's mark for "not set".
local function given(value, unset)
  return value ~= nil and value ~= unset and value or nil
end

local function words(text)
  local list = {}
  for word in (text or ""):gmatch("[^,]+") do list[#list + 1] = word end
  return list
end

local function lists_any(list, partitions)
  for _, name in ipairs(words(list)) do
    if partitions[name] then return true end
  end
  return false
end

local function reserved_partition(job)
  for _, name in ipairs(words(job.reservation)) do
    local reservation = (slurm.reservations or {})[name]
    if reservation and given(reservation.partition, "") then return reservation.partition end
  end
end

local function default_partition(partitions)
  for name, partition in pairs(partitions) do
    if partition.flag_default == 1 then return name end
  end
end

local function host_count(job)
  return given(job.min_nodes, slurm.NO_VAL), given(given(job.max_nodes, slurm.NO_VAL), 0)
end

local function hosts_named(hostlist)
  local count = 0
  for _, item in ipairs(words(hostlist)) do
    local range = item:sub((item:find("[", 1, true) or 0) + 1)
    local first, last = range:match("^(%d+)%-(%d+)%]?$")
    count = count + (first and last - first + 1 or 1)
  end
  return count
end

local function task_count(job)
  return given(job.num_tasks, slurm.NO_VAL), given(given(job.ntasks_per_node, slurm.NO_VAL16), 0)
end

local function whole_slices(hosts, size)
  return math.max(1, math.ceil(hosts / size)) * size
end

-- Returns the number of hosts of a job that has been admitted to slices of that size.
local function hosts_of(record, size)
  return BLOCKS and whole_slices(record.min_nodes or size, size) or size
end

local function tell(message)
  slurm.log_user("@PREFIX@ %s", message)
end

local function refuse(message, code)
  tell(message)
  return code or slurm.ESLURM_INVALID_NODE_COUNT
end
