# FedAvg on the body, under a head that keeps its random start
name: fedbabu
head: null
