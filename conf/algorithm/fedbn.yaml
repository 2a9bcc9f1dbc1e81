# Personal BatchNorm layers (Li et al., 2021)
name: fedbn
