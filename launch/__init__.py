"""`python -m launch`: the same as the `fedstack` command."""
