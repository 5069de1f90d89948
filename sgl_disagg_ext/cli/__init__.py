"""The `sgl-disagg` command: one module a subcommand."""
