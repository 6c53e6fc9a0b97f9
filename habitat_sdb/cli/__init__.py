"""The `habitat-sdb` command."""
