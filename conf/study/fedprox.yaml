# The FedProx paper's Figures 6 and 7, on synthetic data; needs no download
settings:
  experiment: fedprox_synthetic

# The authors' non-IID files look as if their labels were drawn from the softmax.
axes:
  setting:
    - {data.iid: true, system.stragglers: 0}
    - {data.labels: softmax, data.alpha: 0, data.beta: 0, system.stragglers: 0}
    - {data.labels: softmax, data.alpha: 0.5, data.beta: 0.5, system.stragglers: 0}
    - {data.labels: softmax, data.alpha: 1, data.beta: 1, system.stragglers: 0}
    - {data.labels: softmax, data.alpha: 1, data.beta: 1, system.stragglers: 0.5}
    - {data.labels: softmax, data.alpha: 1, data.beta: 1, system.stragglers: 0.9}
  seed: [0, 1, 2]

methods:
  FedAvg: {algorithm: fedavg, system.partial_work: drop}  # As the paper's baseline does.
  FedProx 0: {algorithm.mu: 0}
  FedProx 1: {algorithm.mu: 1}

report:
  metric: test/accuracy
  last: 50
  columns: [data.iid, data.alpha, system.stragglers]
  width: 470

published:
  source: Li et al., arXiv 1812.06127 v5, Figures 6 and 7, as means over the curves' last 50 rounds
  figures:
    FedAvg:
      data.iid=true: 89
      data.alpha=0: 68
      data.alpha=0.5: 70
      data.iid=false data.alpha=1 system.stragglers=0: 63
      system.stragglers=0.5: 63
      system.stragglers=0.9: 59
    FedProx 0:
      system.stragglers=0.5: 65
      system.stragglers=0.9: 66
    FedProx 1:
      data.iid=true: 70
      data.alpha=0: 80
      data.alpha=0.5: 77
      data.iid=false data.alpha=1 system.stragglers=0: 69
      system.stragglers=0.5: 69
      system.stragglers=0.9: 70
