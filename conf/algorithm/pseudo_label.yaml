# Semi-supervised FedAvg: unlabelled rows get the class of which the global model is sure (Lee, 2013)
name: pseudo_label
threshold: 0.95
warmup: 50
