# PFLlib's own draw of a Dirichlet split
name: pfllib
clients: 20
alpha: 0.1
min_size: 40
seed: 1
unseen: 0.0
held_out: null
label_noise: 0.0
noise_kind: symmetric
unlabelled: 0.0
unlabelled_by: rows
