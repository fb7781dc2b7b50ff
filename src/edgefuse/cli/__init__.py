"""The `edgefuse` command: one file a subcommand."""
