# The two-convolution network of the FedAvg paper
name: cnn
projection: null
