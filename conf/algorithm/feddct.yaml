# A divided network, co-trained by clusters of clients (Nguyen et al., 2022)
name: feddct
split: 4
clusters: random
cotraining: 0.5
ramp: 40
combine: logits
mu: 0.0
