"""The entries of the table, by subject."""
