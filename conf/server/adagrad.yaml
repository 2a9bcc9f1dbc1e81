# FedAdagrad (Reddi et al., 2021)
name: adagrad
lr: 0.01
beta1: 0.0
tau: 0.001
bias_correction: false
