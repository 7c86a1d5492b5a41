"""The `opreg` command."""
