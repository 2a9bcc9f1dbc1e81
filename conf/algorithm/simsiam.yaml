# FedAvg on the SimSiam loss; its settings are under task
name: simsiam
