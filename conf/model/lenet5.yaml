# LeNet-5 with ReLU and max-pooling
name: lenet5
