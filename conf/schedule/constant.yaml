# The same learning rate in every round
name: constant
warmup: 0
rounds: null
