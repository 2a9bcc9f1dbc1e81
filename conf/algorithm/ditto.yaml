# Personal models that are pulled towards FedAvg's (Li et al., 2021)
name: ditto
mu: 0.1
personal_epochs: null
