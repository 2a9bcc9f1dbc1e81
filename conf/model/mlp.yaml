# A multilayer perceptron with ReLU
name: mlp
hidden: [64]
dropout: 0.0
projection: null
