-- Slurm shows us the components of a heterogeneous job one after another, the first one first.
local script_counts -- how the first one counts memory, if it runs a script on the site's node

-- Returns "cpu" or "node" for how a job's memory is counted, or nil if it has no amount.
local function memory_kind(job, partition)
  if given(job.min_mem_per_cpu, slurm.NO_VAL64) then return "cpu" end
  if given(job.min_mem_per_node, slurm.NO_VAL64) then return "node" end
  if not partition then return nil end
  if given(partition.def_mem_per_cpu, 0) then return "cpu" end
  if given(partition.def_mem_per_node, 0) then return "node" end
  return SITE_COUNTS_MEMORY_BY
end

-- Returns the megabytes of a host that the job asks for or its partition gives, whichever is more.
local function host_memory(job, partition, host)
  local by_node = given(job.min_mem_per_node, slurm.NO_VAL64) or 0
  local by_cpu = given(job.min_mem_per_cpu, slurm.NO_VAL64) or 0
  local default = given(partition.def_mem_per_node, 0)
    or (given(partition.def_mem_per_cpu, 0) or math.huge) * host.cpus
  return math.min(math.max(by_node, by_cpu * host.cpus, default), host.memory_for_jobs)
end

-- Counts a TPU component's memory in the way that the job's script has it. srun refuses two kinds,
-- and on the site's node no script of ours can take one away.
local function match_scripts_memory(job, list, partitions)
  local name = words(list)[1] or ""
  local partition, host = partitions[name], HOSTS[words(NODESETS[name])[1]]
  local kind = memory_kind(job, partition)
  if (given(job.het_job_offset, slurm.NO_VAL) or 0) == 0 then
    script_counts = job.script and not host and kind
  elseif host and partition and script_counts == "cpu" and kind ~= "cpu" then
    job.min_mem_per_cpu = math.floor(host_memory(job, partition, host) / host.cpus)
  elseif host and partition and script_counts == "node" and kind ~= "node" then
    job.min_mem_per_node = host_memory(job, partition, host)
  end
end
