# FedPAC and its three baselines on Fashion-MNIST, with 20 clients
settings:
  experiment: fedpac_fashion_mnist
  eval.every: 10

axes:
  seed: [0]

methods:
  FedPAC: {algorithm: fedpac}
  FedPer: {algorithm: fedper}
  Local: {algorithm: local}
  FedAvg: {algorithm: fedavg}

report:
  metric: personal/accuracy
  decimals: 2

published:
  source: second-hand, from the README of LingalaRohith/FedPAC; the paper is arXiv 2306.11867
  figures: {FedPAC: 91.83, FedPer: 87.43, Local: 85.68, FedAvg: 85.28}
