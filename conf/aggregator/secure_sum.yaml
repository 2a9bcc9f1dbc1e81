# The mean as SecAgg+ gives it: rounded, added modulo a power of two, and only if enough clients report
name: secure_sum
weighting: samples
clip: 8.0
levels: 4194304
bits: null
neighbours: null
threshold: 0.5
