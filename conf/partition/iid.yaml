# A uniform shuffle, in equal sizes
name: iid
clients: 100
seed: null
unseen: 0.0
held_out: null
label_noise: 0.0
noise_kind: symmetric
unlabelled: 0.0
unlabelled_by: rows
