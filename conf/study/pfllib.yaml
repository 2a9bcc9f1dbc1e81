# Six personalised methods of PFLlib's leaderboard, for 100 of its 2,000 rounds
settings:
  experiment: pfllib_fashion_mnist
  rounds: 100

axes:
  seed: [0]

# The methods' own settings are PFLlib's defaults.
methods:
  FedPer: {algorithm: fedper}
  FedRep: {algorithm: fedrep, algorithm.head_epochs: 1}
  FedBABU: {algorithm: fedbabu, eval.finetune.epochs: 10, eval.every: 0}
  FedProto: {algorithm: fedproto}
  FedRoD: {algorithm: fedrod}
  FedALA: {algorithm: fedala}

report:
  metric: personal/pooled_accuracy
  decimals: 2

published:
  source: PFLlib's leaderboard, arXiv 2312.04992, over 2,000 rounds
  peak: true
  figures: {FedPer: 97.44, FedRep: 97.56, FedBABU: 97.46, FedProto: 97.40, FedRoD: 97.52, FedALA: 97.66}
