# The pFedMe paper's Table 1, on its synthetic set; needs no download
settings:
  experiment: pfedme_synthetic

axes:
  seed: [0, 1, 2]

methods:
  Linear FedAvg: {algorithm: fedavg, server.lr: 1, local.lr: 0.02}
  Linear Per-FedAvg: {algorithm: per_fedavg, server.lr: 1, algorithm.alpha: 0.02, local.lr: 0.002}
  Linear pFedMe: {algorithm.mu: 20}
  MLP FedAvg: {model: &mlp {name: mlp, hidden: [20]}, algorithm: fedavg, server.lr: 1, local.lr: 0.03}
  MLP Per-FedAvg: {model: *mlp, algorithm: per_fedavg, server.lr: 1, algorithm.alpha: 0.01, local.lr: 0.001}
  MLP pFedMe: {model: *mlp, algorithm.mu: 30}

report:
  metric: [test/accuracy, personal/pooled_accuracy]
  last: 10
  decimals: 2

published:
  source: Dinh et al., arXiv 2006.08848, Table 1. These figures are recalled, and not checked against the paper
  figures:
    Linear FedAvg: 77.62
    Linear Per-FedAvg: {personal/pooled_accuracy: 81.49}
    Linear pFedMe: {test/accuracy: 78.65, personal/pooled_accuracy: 83.20}
    MLP FedAvg: 83.64
    MLP Per-FedAvg: {personal/pooled_accuracy: 85.01}
    MLP pFedMe: {test/accuracy: 84.17, personal/pooled_accuracy: 86.36}
