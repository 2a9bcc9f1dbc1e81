# A wide residual network; by default WRN-16-8
name: wide_resnet
depth: 16
factor: 8
dropout: 0.0
