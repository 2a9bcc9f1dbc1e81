# The learning rate is multiplied by gamma at fixed intervals
name: step
every: 30
gamma: 0.1
warmup: 0
rounds: null
