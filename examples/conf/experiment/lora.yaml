# @package _global_
# DistilGPT2 with shared LoRA adapters, and personal ones for each client; give data.path
defaults:
  - override /algorithm: ditto
  - override /data: text
  - override /model: custom

rounds: 5
clients_per_round: 2
data:
  tokenizer: ${model.base}
  length: 32
model:
  _target_: lora.build
  base: distilbert/distilgpt2
local:
  steps: 4
  batch_size: 4
  optimizer: adamw
  lr: 0.003
eval:
  every: 0
