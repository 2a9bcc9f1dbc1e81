# Groups of clients that share a few dominant classes, as in the FedPAC paper
name: dominant
clients: 100
seed: null
groups: 5
classes: 3
uniform: 0.2
samples: null
test_samples: null
unseen: 0.0
held_out: null
label_noise: 0.0
noise_kind: symmetric
unlabelled: 0.0
unlabelled_by: rows
