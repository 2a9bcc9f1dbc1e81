# Client-level differential privacy, by clipping and noise (McMahan et al., 2018)
name: gaussian
clip: 1.0
noise_multiplier: null
epsilon: null
delta: 1.0e-5
canaries: 0
quantile: null
clip_lr: 0.2
count_noise: null
