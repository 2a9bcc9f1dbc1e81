"""Compiled kernels for float32 on a CPU. They are optional: torch does the same work where they were not built."""
