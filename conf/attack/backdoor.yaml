# Some clients teach the model that a stamp means a class (Bagdasaryan et al., 2020)
name: backdoor
fraction: 0.2
outsiders: false
target: 0
size: 3
poisoned_share: 0.5
scale: null
rounds: null
