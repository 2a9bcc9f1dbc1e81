# A small untrained Llama on bytes, which needs no download
name: random_llama
width: 64
layers: 2
lora:
  rank: 8
  alpha: null
  dropout: 0.0
  targets: all
dtype: float32
gradient_checkpointing: false
packing: auto
