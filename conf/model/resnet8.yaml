# The FedGKT paper's client model
name: resnet8
