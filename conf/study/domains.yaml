# Leave one domain out, on digits that are turned by four angles; needs no download
settings:
  data.rotations: [0, 15, 30, 45]
  rounds: 50

axes:
  partition.held_out: [0, 15, 30, 45]
  seed: [0, 1, 2]

methods:
  FedAvg: {algorithm: fedavg}
  FedSAM: {algorithm: fedsam}

report:
  metric: unseen/accuracy
