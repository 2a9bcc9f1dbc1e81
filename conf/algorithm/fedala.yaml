# Each client learns how much of the global model's top to take, entry by entry (Zhang et al., 2023)
name: fedala
head: null
share: 0.8
rate: 1.0
threshold: 0.1
