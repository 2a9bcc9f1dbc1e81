# FedAvg within each edge server for some turns, and then over the edges
name: hierarchical
edges: 5
turns: 2
