"""What is kept on disk: the cache, the leases, the event log and the shared log."""
