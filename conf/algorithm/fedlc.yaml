# FedAvg on logits that are calibrated by each client's class counts
name: fedlc
tau: 1.0
