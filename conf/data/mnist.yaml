# MNIST, from a folder or downloaded
name: mnist
path: null
val_fraction: 0.0
seed: 0
normalize: false
