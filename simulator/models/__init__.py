"""The built-in models, which size themselves from the data, and the user's own."""
