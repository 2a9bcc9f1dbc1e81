# FLamby's six methods on heart disease in four hospitals
settings:
  experiment: flamby_heart

axes:
  seed: range(10)

methods:
  FedAvg: {algorithm: fedavg}
  FedProx: {algorithm: fedprox, algorithm.mu: 0.01}
  SCAFFOLD: {algorithm: scaffold}
  FedAdam: {server: {name: adam, lr: 0.01, beta2: 0.999, tau: 1e-8}, local.lr: 0.01}
  FedYogi: {server: {name: yogi, lr: 0.01, beta2: 0.999, tau: 1e-8}, local.lr: 0.003162}
  FedAdagrad: {server: {name: adagrad, lr: 0.316228, beta1: 0.9, tau: 1e-8}, local.lr: 0.003162}

report:
  metric: personal/accuracy

published:
  source: FLamby, arXiv 2210.04620, as means over the five seeds in its result files
  figures: {FedAvg: 68.5, FedProx: 68.5, SCAFFOLD: 68.4, FedAdam: 72.6, FedYogi: 73.1, FedAdagrad: 73.1}
