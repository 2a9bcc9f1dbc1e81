# Synthetic(alpha, beta) of the FedProx paper, with clients of its own
name: synthetic
alpha: 1.0
beta: 1.0
iid: false
labels: argmax
clients: 30
test_fraction: 0.1
val_fraction: 0.0
server_fraction: 0.0
seed: 0
normalize: false
augment: none
crop_padding: 4
crop_area: 0.5
mixup_alpha: 0.2
public: true
unlabelled: auto
