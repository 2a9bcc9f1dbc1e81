# The network of Reddi et al. for EMNIST, with dropout
name: emnist_cnn
