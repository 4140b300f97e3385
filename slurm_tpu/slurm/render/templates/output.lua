-- Returns the path that Slurm will open. Only the symbols that can change its folder are expanded.
local function output_path(pattern, setting)
  local symbols = { u = "user_name", x = "name" }
  local path = pattern:gsub("%%%d*(.)", function(letter)
    return symbols[letter] and setting(symbols[letter])
  end)
  if pattern:find("\\", 1, true) then path = pattern:gsub("\\(\\?)", "%1") end
  if pattern:sub(1, 1) == "/" then return path end
  return (setting("work_dir") or ""):gsub("/$", "") .. "/" .. path
end

-- Returns whether a file there can be written and outlives the host. The innermost mount decides.
local function is_kept(path, mounts)
  local parts = {}
  for part in path:gmatch("[^/]+") do
    if part == ".." then
      parts[#parts] = nil
    elseif part ~= "." then
      parts[#parts + 1] = part
    end
  end
  local kept, prefix = false, ""
  for _, part in ipairs(parts) do
    prefix = prefix .. "/" .. part
    if mounts[prefix] ~= nil then kept = mounts[prefix] end
  end
  return path:sub(1, 1) == "/" and (kept or prefix == "/dev/null")
end

local function refuse_output(path, option, nodeset)
  local folders = {}
  for folder, kept in pairs(MOUNTS[nodeset]) do
    if kept then folders[#folders + 1] = folder end
  end
  table.sort(folders)
  local advice = string.format(
    "Its hosts keep only what is in %s. Submit from there, or name a path there with -D or %s.",
    table.concat(folders, ", "), option)
  if #folders == 0 then
    advice = string.format(
      "Its hosts have no shared folder to write to. Ask an admin to set network_storage, or use "
        .. "srun or %s /dev/null.", option)
  end
  return refuse(string.format("On %s, this job's output in %s would be lost. %s",
    nodeset, path:gsub("%c", "?"), advice), slurm.ESLURM_ACCESS_DENIED)
end

-- `setting` gives a field of the job by its name, or nil where the job has Slurm's default.
local function check_output_files(list, setting)
  local patterns = { ["-o"] = setting("std_out") or "slurm-%j.out", ["-e"] = setting("std_err") }
  for _, partition in ipairs(words(list)) do
    for _, nodeset in ipairs(words(NODESETS[partition])) do
      for _, option in ipairs({ "-o", "-e" }) do
        local path = patterns[option] and output_path(patterns[option], setting)
        if path and not is_kept(path, MOUNTS[nodeset]) then
          return refuse_output(path, option, nodeset)
        end
      end
    end
  end
  return slurm.SUCCESS
end

-- srun sends its output back, and a heterogeneous job's script runs only in its first component.
local function runs_a_script(job)
  return (given(job.het_job_offset, slurm.NO_VAL) or 0) == 0 and job.script ~= nil
end

-- Refuses output on a TPU host's own disk, which would be lost though the job ends as COMPLETED.
local function check_output(job, list)
  if not lists_any(list, NODESETS) or not runs_a_script(job) then return slurm.SUCCESS end
  return check_output_files(list, function(name) return given(job[name], "") end)
end

local function check_output_on_update(job, record, list)
  local moves = job.partition or job.std_out or job.std_err or job.work_dir or job.name
  if not (moves and lists_any(list, NODESETS) and runs_a_script(record)) then
    return slurm.SUCCESS
  end
  return check_output_files(list, function(name) return given(job[name] or record[name], "") end)
end
