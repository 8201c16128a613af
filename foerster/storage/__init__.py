"""The file format, and ArviZ's layout."""
