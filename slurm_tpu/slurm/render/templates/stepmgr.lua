-- Returns whether a job may have the name of the submitting job's step manager, which some releases
-- of sbatch and salloc pass on. Slurm replaces that only for a job that has its own, and srun fails
-- with the old one. Slurm shows us no environment of salloc's, so its host has to tell.
local function may_inherit_step_manager(job)
  if job.script then return job.environment.SLURM_STEPMGR end
  return NESTING_HOSTS[((job.alloc_node or ""):match("^[^.]*"):gsub("%d+", "#"))]
end

-- Gives the site's own jobs the step manager that enable_stepmgr asks for, and keeps it from TPU
-- jobs where it is slow. A batch job keeps its own --stepmgr, as its srun runs on a TPU host.
local function choose_step_manager(job, partition)
  local flag = slurm.STEPMGR_ENABLED
  if not (flag and CHOOSES_STEPMGR) then return end
  local asked = math.floor(job.bitflags / flag) % 2 == 1
  local on_tpu = lists_any(partition, SLICE)
  if STEPMGR_FOR_SITE and (not on_tpu or may_inherit_step_manager(job)) then
    if not asked then job.bitflags = job.bitflags + flag end
  elseif asked and on_tpu and not job.script then
    job.bitflags = job.bitflags - flag
    tell("slurmctld will manage this job's steps. With --stepmgr, each srun outside the TPU would "
      .. "spend 10 s looking up its host's name. sbatch --stepmgr has no such delay.")
  end
end
