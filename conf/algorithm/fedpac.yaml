# Aligned features and combined personal heads (Xu et al., 2023)
name: fedpac
head: null
alignment: 1.0
head_lr: 0.1
