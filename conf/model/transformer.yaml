# A small causal Transformer
name: transformer
width: 128
layers: 2
heads: 4
dropout: 0.0
