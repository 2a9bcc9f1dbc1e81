# The HeteroFL paper's four convolutions with BatchNorm
name: heterofl_cnn
width: 64
