# A model that is good after one step on a client's data (first order)
name: per_fedavg
alpha: 0.05
