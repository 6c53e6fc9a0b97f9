"""The command line's grammar. It imports no command, so that `--help` is instant."""
