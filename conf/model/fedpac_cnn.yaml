# The FedPAC paper's network for Fashion-MNIST
name: fedpac_cnn
