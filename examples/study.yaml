# Four methods with their own grids, on three splits of digits. EF-signSGD is in ef_sign.py, beside this file.
settings:
  rounds: 30
  clients_per_round: 10
  partition.clients: 50
  data.val_fraction: 0.15
  local: {epochs: 3, batch_size: 10}

axes:
  split:
    - {partition: iid}
    - {partition: dirichlet, partition.alpha: 0.5}
    - {partition: dirichlet, partition.alpha: 0.1}
  seed: [0, 1, 2]

methods:
  FedAvg:
    grid:
      local.lr: [0.1, 0.2, 0.4, 0.8, 1.6]
  FedProx:
    algorithm: fedprox
    grid:
      local.lr: [0.1, 0.2, 0.4, 0.8, 1.6]
      algorithm.mu: [0, 0.001, 0.01, 0.1]
  SCAFFOLD:
    algorithm: scaffold
    grid:
      local.lr: [0.05, 0.1, 0.2, 0.4, 0.8, 1.6]
  EF-signSGD:
    algorithm: custom
    algorithm._target_: ef_sign.EfSign
    grid:
      local.lr: [0.05, 0.1, 0.2, 0.4, 0.8, 1.6]

tune: val/accuracy

report:
  last: 5
  baseline: FedAvg
