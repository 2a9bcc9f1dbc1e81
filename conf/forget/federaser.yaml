# Shorter rounds, with the lengths of the run's own updates (Liu et al., 2021)
name: federaser
clients: ???
ratio: 0.5
interval: 1
