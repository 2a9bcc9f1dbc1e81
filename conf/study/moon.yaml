# MOON and its three baselines on CIFAR-10, all with the projection head; not yet run on that data
settings:
  experiment: moon_cifar10

axes:
  seed: [0, 1, 2]

methods:
  MOON: {algorithm: moon}
  FedProx: {algorithm: fedprox, algorithm.mu: 0.01}
  SCAFFOLD: {algorithm: scaffold}
  FedAvg: {algorithm: fedavg}

report:
  metric: test/accuracy

published:
  source: Li, He and Song, arXiv 2103.16257, Table 1
  figures: {MOON: 69.1, FedProx: 66.9, SCAFFOLD: 66.6, FedAvg: 66.3}
