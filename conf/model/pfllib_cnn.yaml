# PFLlib's network: that of the FedAvg paper, without padding
name: pfllib_cnn
