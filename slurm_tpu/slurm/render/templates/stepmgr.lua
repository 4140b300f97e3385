-- Gives the site's own jobs the step manager that enable_stepmgr asks for, and keeps it from TPU
-- jobs where it is slow. A batch job keeps its own --stepmgr, as its srun runs on a TPU host.
local function choose_step_manager(job, partition)
  local flag = slurm.STEPMGR_ENABLED
  if not (flag and CHOOSES_STEPMGR) then return end
  local asked = math.floor(job.bitflags / flag) % 2 == 1
  local on_tpu = lists_any(partition, SLICE)
  -- Some releases of sbatch pass on the name of the submitting job's step manager. Slurm replaces
  -- that only for a job that has its own, and srun fails with the old one.
  local inherits = job.script and job.environment.SLURM_STEPMGR
  if not asked and STEPMGR_FOR_SITE and (inherits or not on_tpu) then
    job.bitflags = job.bitflags + flag
  elseif asked and on_tpu and not job.script then
    job.bitflags = job.bitflags - flag
    tell("slurmctld will manage this job's steps. With --stepmgr, each srun outside the TPU would "
      .. "spend 10 s looking up its host's name. sbatch --stepmgr has no such delay.")
  end
end
