# HeteroFL on MNIST with two narrow networks, alone and mixed
settings:
  experiment: heterofl_mnist

axes:
  seed: [0]

methods:
  Mixed: {algorithm.widths: [1, 0.5]}
  8 channels: {algorithm.widths: [1], algorithm.redraw: false}
  4 channels: {algorithm.widths: [1], algorithm.redraw: false, model.width: 4}

report:
  metric: test/accuracy
  decimals: 2

published:
  source: the rerun of arXiv 2010.01264 in Flower's baselines/heterofl
  figures: {Mixed: 99.12, 8 channels: 99.07, 4 channels: 98.46}
