# FedAvg on the SimCLR loss; its settings are under task
name: simclr
