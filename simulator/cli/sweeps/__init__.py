"""Sweeps and studies: many jobs in one command."""
