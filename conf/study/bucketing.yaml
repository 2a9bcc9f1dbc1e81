# Robust rules with and without bucketing, under the mimic and ALIE attacks, on label-sorted MNIST
settings:
  experiment: bucketing_mnist

axes:
  attacks:
    - {attack: mimic}
    - {attack: alie, attack.z: 0.2533}
  seed: [0]

methods:
  Clipping: {aggregator.bucketing: null}
  Clipping with buckets: {aggregator.bucketing: 2}
  Geometric median with buckets: {aggregator: geometric_median, aggregator.iterations: 8, aggregator.bucketing: 2}

report:
  metric: test/accuracy
  last: 5

published:
  source: Karimireddy, He and Jaggi, arXiv 2006.09365, as means over the three seeds in their logs
  figures:
    Clipping: {attack=mimic: 91.5, attack=alie: 91.1}
    Clipping with buckets: {attack=mimic: 92.6, attack=alie: 91.3}
    Geometric median with buckets: {attack=mimic: 91.2, attack=alie: 91.2}
