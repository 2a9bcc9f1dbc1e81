"""The command line: Hydra in, checked configs out."""
