local LONGEST_NOTICE = 500

-- Returns the line that an admin left in a paused nodeset's file, or nil.
local function pause_notice(nodeset)
  local file = io.open(PAUSE_PREFIX .. nodeset)
  if not file then return nil end
  local text = file:read(LONGEST_NOTICE) or ""
  file:close()
  return given((text:match("^[^\n]*"):gsub("%c", " ")), "")
end

local function tell_of_pauses(partition)
  local told = {}
  for _, name in ipairs(words(partition)) do
    for _, nodeset in ipairs(words(NODESETS[name])) do
      local notice = pause_notice(nodeset)
      if notice and not told[notice] then
        told[notice] = true
        tell(notice)
      end
    end
  end
end
