# FedAvg and four corrections for drift, each tuned, on label-skewed digits; needs no download
settings:
  experiment: scaffold
  rounds: 30
  data.val_fraction: 0.15

axes:
  seed: [0, 1, 2]

grid:
  local.lr: [0.03, 0.1, 0.3, 1]

methods:
  FedAvg:
    algorithm: fedavg
  FedProx:
    algorithm: fedprox
    grid:
      algorithm.mu: [0, 0.001, 0.01, 0.1]
  FedNova:
    algorithm: fednova
  FedDyn:
    algorithm: feddyn
    grid:
      algorithm.alpha: [0.0001, 0.001, 0.01, 0.1]
  SCAFFOLD:
    algorithm: scaffold

tune: val/accuracy

report:
  baseline: FedAvg
