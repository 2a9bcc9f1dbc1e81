"""Processes, devices and collectives: the only code that names a kind of accelerator."""
