# Every key is described in docs/configuration.md.
defaults:
  - _self_
  - algorithm: fedavg
  - data: digits
  - partition: auto
  - stream: none
  - model: mlp
  - task: auto
  - schedule: constant
  - selection: uniform
  - server: sgd
  - aggregator: mean
  - privacy: none
  - compression: none
  - attack: none
  - forget: none
  - precision: fp32

experiment: null
label: null
note: null
seed: 0
rounds: 100
clients_per_round: null
init_weights: null

local:
  epochs: 1
  steps: null
  batch_size: 32
  shuffle: true
  run_on: false
  optimizer: sgd
  lr: 0.05
  momentum: 0.0
  nesterov: false
  amsgrad: false
  weight_decay: 0.0
  decay_biases: true
  label_smoothing: 0.0
  clip: null
  accumulate: 1
  fused: false

system:
  stragglers: 0.0
  partial_work: auto
  client_dropout: 0.0
  deadline: null
  over_selection: 0.0
  speed: 100.0
  speed_spread: 0.0
  bandwidth: 1.0e+6
  bandwidth_spread: 0.0
  availability: 1.0
  availability_spread: 0.0
  period: 600.0
  trace: null

eval:
  every: 1
  metrics: []
  answer_tokens: 128
  finetune:
    epochs: 0
    lr: null

probe:
  epochs: 50
  batch_size: 256
  lr: 0.01
  momentum: 0.9
  augment: none
  standardize: true

early_stop:
  metric: null
  target: null
  patience: 10
  mode: auto
  min_delta: 0.0

callbacks: {}

checkpoint:
  every: auto
  keep: 2

sweep:
  parallel: auto

run_dir: null
resume: false
accept_changes: false
code_dir: null
state_memory: 1024
device: auto
device_list: null
nprocs: auto
threads: 1
engine: auto
pack_size: auto
capture: auto
kernels: auto
timeout: 1800
deterministic: false
profile: false
