"""fedstack: a federated-learning simulator that trains clients in stacks."""

__version__ = "0.1.0"
__all__ = ["__version__"]
