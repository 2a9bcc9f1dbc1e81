# FedAvg, and then distillation of the clients' ensemble on the server's samples
name: feddf
server_steps: 100
server_batch_size: 128
server_lr: 0.001
widths: [1.0]
