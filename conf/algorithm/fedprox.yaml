# FedAvg with a proximal term, keeping the stragglers' partial work (Li et al., 2020)
name: fedprox
mu: 0.01
