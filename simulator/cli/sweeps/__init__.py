"""Sweeps and studies: many jobs in one command."""

from simulator.runtime.workers import Template

TEMPLATE = Template("simulator.cli.sweeps.side_by_side")
"""What the processes of jobs that run side by side are forked from."""
