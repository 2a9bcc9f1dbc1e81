# Federated averaging (McMahan et al., 2017)
name: fedavg
