"""Everything that `check` and `render` object to. Each check yields findings, and goes on."""
