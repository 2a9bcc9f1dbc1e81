# FedAvg with sharpness-aware local steps
name: fedsam
rho: 0.1
