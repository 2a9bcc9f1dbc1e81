"""From overrides to a checked config. This file imports nothing, so that `--help` loads no torch."""
