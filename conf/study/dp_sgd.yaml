# Tramèr and Boneh's DP-SGD on Fashion-MNIST and MNIST
settings:
  experiment: dp_sgd_fashion_mnist

axes:
  seed: [0]

methods:
  Fashion-MNIST: {data: fashion_mnist}
  MNIST: {data: mnist, rounds: 4680, local.batch_size: 512, local.lr: 0.5, privacy.noise_multiplier: 1.23}

report:
  metric: [test/accuracy, privacy/sample_epsilon]
  decimals: 2

published:
  source: arXiv 2011.11660, by its repository. Its ε of 3 is 2.59 and 2.58 by today's conversion from RDP
  figures:
    Fashion-MNIST: {test/accuracy: 86.0, privacy/sample_epsilon: 2.59}
    MNIST: {test/accuracy: 98.1, privacy/sample_epsilon: 2.58}
