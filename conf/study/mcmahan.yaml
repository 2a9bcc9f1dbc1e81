# The FedAvg paper's rounds to 97% on MNIST with its 2NN, and to 99% with its CNN
settings:
  experiment: mcmahan_mnist

axes:
  partition: [iid, shards]
  seed: [0]

# The paper's rates are 10^(1/3) apart, and it doesn't say which won. A run may take about twice the published rounds.
methods:
  2NN FedSGD: {local.batch_size: 600, rounds: 3000, grid: {local.lr: [0.215, 0.464, 1]}}
  2NN E1 B50: {local.batch_size: 50, rounds: 2000, grid: {local.lr: [0.1, 0.215, 0.464, 1]}}
  2NN E1 B10: {rounds: 1500, grid: &rates {local.lr: [0.0464, 0.1, 0.215, 0.464]}}
  2NN E10 B10: {local.epochs: 10, rounds: 1000, grid: *rates}
  2NN E20 B50: {local.epochs: 20, local.batch_size: 50, rounds: 1500, grid: {local.lr: [0.1, 0.215, 0.464, 1]}}
  2NN E20 B10: {local.epochs: 20, rounds: 1500, grid: *rates}
  CNN E1 B10: {model: cnn, early_stop.target: 0.99, rounds: 700, grid: *rates}

report:
  metric: test/accuracy
  rows: [method, local.lr]
  target: 0.97

published:
  source: McMahan et al., arXiv 1602.05629 v3, Tables 2 and 4
  rounds: true
  figures:
    2NN FedSGD: {partition=iid: 1468, partition=shards: 1817}
    2NN E1 B50: {partition=iid: 144, partition=shards: 1183}
    2NN E1 B10: {partition=iid: 92, partition=shards: 831}
    2NN E10 B10: {partition=iid: 34, partition=shards: 497}
    2NN E20 B50: {partition=iid: 39, partition=shards: 835}
    2NN E20 B10: {partition=iid: 32, partition=shards: 738}
    CNN E1 B10: {partition=iid: 34, partition=shards: 350}
