# Client-level privacy by correlated noise, without credit for sampling (McMahan et al., 2024)
name: ftrl
clip: 1.0
noise_multiplier: null
epsilon: null
delta: 1.0e-5
canaries: 0
min_separation: null
max_participations: null
