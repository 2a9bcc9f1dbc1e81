"""The trainer that runs a pack of clients as one tensor computation."""
