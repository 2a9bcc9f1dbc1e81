# Size skew: the clients' sizes follow Dir(alpha)
name: quantity
clients: 100
alpha: 0.5
min_size: 1
seed: null
unseen: 0.0
