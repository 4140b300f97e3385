local LONGEST_IMAGE = 400

-- Returns whether an entry of job_images allows the image. An entry that ends in / allows a whole
-- folder, and an entry with no tag allows every tag of its image.
local function allows(entry, image)
  local rest = image:sub(#entry + 1)
  if image:sub(1, #entry) ~= entry then return false end
  if entry:sub(-1) == "/" then return rest ~= "" end
  local is_pinned = entry:match("[^/]*$"):find("[:@]") ~= nil
  return rest == "" or (not is_pinned and rest:find("^[:@][^/]+$") ~= nil)
end

-- Returns why a job on that nodeset cannot have the image and what to do instead, or nil.
local function image_objection(image, nodeset, uid)
  local entries = words(JOB_IMAGES[nodeset])
  if not SLURM_RUNS_IMAGES then
    return "On a TPU, --container needs Slurm 24.11 or later. Leave it out."
  elseif #entries == 0 then
    return string.format(
      "Jobs on %s run in its own image. Leave out --container, or ask an admin to set job_images.",
      nodeset)
  elseif uid == 0 then
    return "A job's own image never runs as root. Submit it as another user."
  end
  local is_name = #image <= LONGEST_IMAGE and image:find("^%w[%w._:@/-]*$")
    and not image:find("/[./]")
  for _, entry in ipairs(is_name and entries or {}) do
    if allows(entry, image) then return nil end
  end
  return string.format(
    "On %s, --container takes the name of a Docker image, and only of these: %s.",
    nodeset, table.concat(entries, ", "))
end

-- Refuses an image that is not allowed, because a TPU host that cannot run it would ignore it.
local function check_image(image, list, uid)
  for _, partition in ipairs(given(image, "") and words(list) or {}) do
    for _, nodeset in ipairs(words(NODESETS[partition])) do
      local advice = image_objection(image, nodeset, uid)
      if advice then return refuse(advice, slurm.ESLURM_ACCESS_DENIED) end
    end
  end
  return slurm.SUCCESS
end
