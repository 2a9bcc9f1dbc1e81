# FedAvg for data that changes: each client also trains on a few of its earlier rows
name: replay
memory: 20
