"""What admins are shown, worked out from snapshots and the ledger. No I/O, and no clock."""
