"""The built-in networks, which size themselves from the data."""
