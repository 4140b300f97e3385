"""What admins are shown, worked out from snapshots and the event log. No I/O, and no clock."""
