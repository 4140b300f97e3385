"""What is kept on disk: the cache, the claims and the event event log."""
