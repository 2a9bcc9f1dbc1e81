# Size skew: the clients' sizes follow Dir(alpha)
name: quantity
clients: 100
alpha: 0.5
min_size: 1
seed: null
unseen: 0.0
held_out: null
label_noise: 0.0
noise_kind: symmetric
unlabelled: 0.0
unlabelled_by: rows
