local NO_SUCH_NODES = 2014 -- ESLURM_REQUESTED_NODE_CONFIG_UNAVAILABLE, which Lua is not given
local MOST_CHOICES = 12 -- in one message

local function has(list, wanted)
  for _, word in ipairs(words(list)) do
    if word == wanted then return true end
  end
  return false
end

local function is_tpu_feature(word)
  local is_type = TPU_GENERATIONS[word:match("^(.+)%-%d+$")]
  return TPU_FEATURES[word] or (is_type and not SITE_FEATURES[word])
end

-- Returns the TPU features in a job's constraint, and whether any one of them is enough. Returns
-- none if the constraint mixes operators or the job has --prefer, which is left for Slurm to judge.
local function tpu_features(job)
  local constraint = job.features or ""
  local found, ambiguous, any = {}, {}, constraint:find("|", 1, true) ~= nil
  if given(job.prefer, "") or (any and constraint:find("[&,]")) then return {} end
  for word in constraint:gmatch("[^%[%]()&|,]+") do
    if is_tpu_feature(word) then
      found[#found + 1] = word
    elseif any then
      return {}
    elseif TPU_GENERATIONS[word] or TIERS[word] or word:find("^%d+x[%dx]+$") then
      ambiguous[#ambiguous + 1] = word
    end
  end
  -- Beside a feature that only TPUs have, a word such as v4 or spot speaks of a TPU.
  for _, word in ipairs(#found > 0 and ambiguous or {}) do found[#found + 1] = word end
  return found, any
end

-- Returns each GRES that a job asks for. Slurm writes gres:NAME or gres/NAME, then any type and
-- count. If a GRES is repeated, the last request counts.
local function gres_requests(job)
  local found = {}
  for _, field in ipairs({ "tres_per_node", "tres_per_job", "tres_per_task", "tres_per_socket" }) do
    for _, item in ipairs(words(job[field])) do
      local name, rest = item:match("^gres[:/]([^:=]+)(.*)$")
      if name then
        local kind, count = rest:match("^:(%a[^:=]*)"), tonumber(rest:match("[:=](%d+)$") or 1)
        local key = table.concat({ field, name, kind }, ":")
        found[key] = count > 0 and { name = name, type = kind, count = count, field = field } or nil
      end
    end
  end
  return found
end

local function request_for(job, name)
  for _, gres in pairs(gres_requests(job)) do
    if gres.name == name then return gres end
  end
end

-- Returns the count in a job's --gres=tpu:COUNT, or nil.
local function chips_a_host(job)
  local gres = request_for({ tres_per_node = job.tres_per_node }, "@TPU@")
  return gres and gres.count
end

-- Returns how many devices a request comes to for the whole job.
local function total_of(gres, job)
  if gres.field == "tres_per_job" then return gres.count end
  local times = gres.field == "tres_per_task" and task_count(job) or host_count(job)
  return gres.count * (times or 1)
end

local function asks_for_tpu(job)
  return (request_for(job, "@TPU@") and not SITE_HAS_TPU_GRES) or #tpu_features(job) > 0
end

local function feature_misfit(job, host)
  local wanted, any = tpu_features(job)
  local lacking = {}
  for _, feature in ipairs(wanted) do
    if not has(host.features, feature) then lacking[#lacking + 1] = feature end
  end
  if #lacking == 0 or (any and #lacking < #wanted) then return nil end
  return string.format(
    "Its hosts lack the feature %s. Leave out -C, or use -C %s.", lacking[1], host.type)
end

local function gres_misfit(job, host, partition)
  for _, gres in pairs(gres_requests(job)) do
    if not has(host.gres_names, gres.name) then
      return string.format("Its hosts have no GRES %s, so leave that out.", gres.name)
    elseif gres.name == "@TPU@" and host.chips then
      local is_served = gres.field == "tres_per_node" and gres.count == 1 or gres.count == host.chips
      if ONE_CHIP[partition] and host.cpus_a_chip and not is_served then
        return string.format(
          "A job gets one chip or the whole host: use --gres=@TPU@:1 or --gres=@TPU@:%d.", host.chips)
      elseif gres.count > host.chips or (gres.type or host.chip_type) ~= host.chip_type then
        return string.format(
          "--gres counts the chips of one host: use --gres=%s, or leave it out, as a job gets "
            .. "them all.", host.tpu_gres)
      end
    end
  end
end

local function size_misfit(job, host)
  local memory = given(job.min_mem_per_node, slurm.NO_VAL64) or 0
  local per_task = given(job.cpus_per_task, slurm.NO_VAL16) or 1
  local cpus = math.max(per_task, given(job.pn_min_cpus, slurm.NO_VAL16) or 1)
  if memory > host.memory then
    return string.format(
      "Leave out --mem, as a job gets all of a host's memory, or use at most --mem=%dM.",
      host.memory_for_jobs)
  elseif cpus > host.cpus then
    return string.format("Ask for at most %d CPUs a host, over all of its tasks.", host.cpus)
  end
end

-- Returns advice if a job asks for too many hosts. host_objection covers jobs that get one slice.
local function count_misfit(job, partition)
  local host, least = HOSTS[partition], host_count(job)
  if host and (BLOCKS or SLICE[partition] == 1) and (least or 0) > host.most_for_a_job then
    return string.format("Use at most -N%d.", host.most_for_a_job)
  end
end

-- Returns what to change so that a job can run in a TPU partition, or nil if it can run there.
local function misfit(job, partition)
  local advice
  for _, nodeset in ipairs(words(NODESETS[partition])) do
    local host = HOSTS[nodeset]
    local change = feature_misfit(job, host) or gres_misfit(job, host, partition)
      or size_misfit(job, host) or count_misfit(job, partition)
    if not change then return nil end
    advice = advice or string.format("%s has %s TPUs. %s", partition, host.type, change)
  end
  return advice
end

-- Returns the same for a list of partitions. Slurm alone judges one that render did not know of.
local function list_misfit(job, list)
  local advice
  for _, name in ipairs(words(list)) do
    local change = misfit(job, name)
    if WITHOUT_TPUS[name] and asks_for_tpu(job) then change = name .. " gives out no TPUs." end
    if not change or WITH_ALTERNATE[name] then return nil end
    advice = advice or change
  end
  return advice
end

local function own_partitions(accepts)
  local names = {}
  for name in pairs(HOSTS) do
    if accepts(name) then names[#names + 1] = name end
  end
  table.sort(names)
  return names
end

local function all_partitions()
  return own_partitions(function() return true end)
end

-- `option` follows each partition's name.
local function choices(names, option)
  local shown = {}
  for at = 1, math.min(#names, MOST_CHOICES) do
    shown[at] = string.format("-p %s%s (%s)", names[at], option or "", HOSTS[names[at]].type)
  end
  return table.concat(shown, ", ") .. (#names > MOST_CHOICES and ", or another in sinfo" or "")
end

-- Returns what to type for just that many chips, or nil if no partition gives that many.
local function ways_to_get(chips)
  local names = own_partitions(function(name)
    return chips == 1 and ONE_CHIP[name] or (HOSTS[name].chips or 0) * SLICE[name] == chips
  end)
  return #names > 0 and choices(names, chips == 1 and " --gres=@TPU@:1" or "") or nil
end

-- Returns the partitions in which a job would pay for no more chips than its --gres asks for.
local function exact_fits(job)
  local chips = chips_a_host(job)
  return own_partitions(function(name)
    local is_whole = chips == HOSTS[name].chips and (host_count(job) or 1) % SLICE[name] == 0
    return chips and (is_whole or (chips == 1 and ONE_CHIP[name])) and not misfit(job, name)
  end)
end

-- Returns advice for a job that counts GPUs, or that counts all its chips where a host's belong.
local function instead_of_count(job)
  local gres = request_for(job, "gpu") or request_for(job, "@TPU@")
  local chips = gres and total_of(gres, job)
  local ways = chips and ways_to_get(chips)
  return ways and string.format(
    " For %d TPU chip%s, use only %s.", chips, chips == 1 and "" or "s", ways)
end

-- Returns advice on which partition to use, for a request that its own partition cannot serve.
local function alternatives(job, fitting, unserved)
  if #fitting > 0 and asks_for_tpu(job) then
    return string.format(" Your request fits %s.", choices(fitting))
  end
  local with_gres = own_partitions(function(name) return not gres_misfit(job, HOSTS[name], name) end)
  local by_count = #with_gres == 0 and instead_of_count(job)
  if by_count or not unserved then return by_count or "" end
  local all = all_partitions()
  if #all == 1 then return " " .. misfit(job, all[1]) end
  return string.format(
    " No partition fits your -C, --gres, --mem and CPUs. Leave them out and use %s.", choices(all))
end

local function refuse_gpus(job)
  local instead = instead_of_count(job) or string.format(" Use %s.", choices(all_partitions()))
  return refuse(
    "This cluster has TPUs and no GPUs, so leave out --gpus and --gres=gpu." .. instead, NO_SUCH_NODES)
end

-- Sends a TPU request that names no partition to the only one that fits, or fits exactly, and
-- refuses a request that cannot run where it goes. Returns the result and the partition.
local function find_hardware(job, partition, named)
  if not HAS_GPUS and next(HOSTS) and request_for(job, "gpu") then return refuse_gpus(job) end
  local advice = list_misfit(job, partition)
  local lacks_partition = not partition and asks_for_tpu(job)
  if not (advice or lacks_partition) or not next(HOSTS) then return slurm.SUCCESS, partition end
  local fitting = exact_fits(job)
  if #fitting == 0 then fitting = own_partitions(function(name) return not misfit(job, name) end) end
  if not named and #fitting == 1 and asks_for_tpu(job) then
    job.partition = fitting[1]
    return slurm.SUCCESS, fitting[1]
  end
  local unserved = not NODESETS[words(partition)[1]]
  if unserved and not named then advice = "Choose a TPU partition with -p." end
  return refuse(advice .. alternatives(job, fitting, unserved), NO_SUCH_NODES)
end

local function warn_of_shared_chips(job, host)
  if not has(host.gres_names, "@TPU@") then return end
  local least, most = host_count(job)
  local tasks, per_host = task_count(job)
  local hosts = math.max(most or least or 1, 1)
  if per_host == 1 or (tasks and tasks <= hosts) or not (tasks or per_host) then return end
  tell(
    "This job may run several tasks on a host, where only one process can open the TPU. Unless it "
      .. "divides the chips itself, use --ntasks-per-node=1.")
end

-- Warns of a --mem-per-cpu that a host cannot give. Whether Slurm then refuses the job depends on
-- its version, and on whether it counts memory.
local function warn_of_memory(job, host)
  if (given(job.min_mem_per_cpu, slurm.NO_VAL64) or 0) * host.cpus > host.memory then
    tell(string.format(
      "A job gets all %d CPUs of a host, so its memory allows --mem-per-cpu=%dM at most. Leave "
        .. "that out to get it all.", host.cpus, math.floor(host.memory_for_jobs / host.cpus)))
  end
end

local function warn_of_hardware(job, partition)
  local host = HOSTS[words(NODESETS[words(partition)[1]])[1]]
  if host then warn_of_shared_chips(job, host) end
  if host and not (host.cpus_a_chip and chips_a_host(job) == 1) then warn_of_memory(job, host) end
end
