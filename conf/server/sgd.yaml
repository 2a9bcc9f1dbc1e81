# Add the mean update, with an optional learning rate and momentum
name: sgd
lr: 1.0
momentum: 0.0
