# Label skew: each class is divided over the clients by Dir(alpha)
name: dirichlet
clients: 100
alpha: 0.5
min_size: 1
capped: false
seed: null
unseen: 0.0
