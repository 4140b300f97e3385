"""One module a command. Each has `configure(parser)` and `run(args) -> exit status`."""
