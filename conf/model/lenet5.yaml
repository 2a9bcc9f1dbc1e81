# LeNet-5 with ReLU and max-pooling
name: lenet5
padded: true
projection: null
