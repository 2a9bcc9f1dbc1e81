# Each client predicts by a learnt mixture of its own model and the global one (Deng et al., 2020)
name: apfl
alpha: 0.5
adaptive: true
