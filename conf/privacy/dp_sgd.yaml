# Sample-level privacy: DP-SGD inside each client
name: dp_sgd
clip: 1.0
noise_multiplier: 1.0
delta: 1.0e-5
