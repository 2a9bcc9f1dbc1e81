# NIID-Bench's four methods on Fashion-MNIST, IID and Dirichlet 0.5
settings:
  experiment: niid_bench_fashion_mnist

axes:
  partition: [dirichlet, iid]
  seed: [0]

methods:
  FedAvg: {algorithm: fedavg}
  SCAFFOLD: {algorithm: scaffold}
  FedProx: {algorithm: fedprox, algorithm.mu: 0.01}
  FedNova: {algorithm: fednova}

report:
  metric: test/accuracy
  decimals: 2

published:
  source: the rerun of arXiv 2102.02079 in Flower's baselines/niid_bench
  peak: true
  figures:
    FedAvg: {partition=dirichlet: 88.09, partition=iid: 89.23}
    SCAFFOLD: {partition=dirichlet: 88.44, partition=iid: 89.33}
    FedProx: {partition=dirichlet: 88.15, partition=iid: 89.42}
    FedNova: {partition=dirichlet: 88.22, partition=iid: 89.36}
