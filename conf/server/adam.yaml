# FedAdam (Reddi et al., 2021)
name: adam
lr: 0.01
beta1: 0.9
beta2: 0.99
tau: 0.001
bias_correction: false
