# Small client models and a large server model that teach each other (He et al., 2020)
name: fedgkt
temperature: 3.0
alpha: 1.0
cut: null
server_alpha: 1.0
server_blocks: 6
server_target: null
server_epochs: 1
server_batch_size: 64
server_optimizer: adam
server_lr: 0.001
server_momentum: 0.0
server_nesterov: false
server_amsgrad: false
server_weight_decay: 0.0
