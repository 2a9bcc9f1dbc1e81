# Label skew: each class is divided over the clients by Dir(alpha)
name: dirichlet
clients: 100
alpha: 0.5
min_size: 1
capped: false
seed: null
unseen: 0.0
held_out: null
label_noise: 0.0
noise_kind: symmetric
unlabelled: 0.0
unlabelled_by: rows
