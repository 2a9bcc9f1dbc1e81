# Personal bodies and a shared head (Liang et al., 2020)
name: lg_fedavg
head: null
