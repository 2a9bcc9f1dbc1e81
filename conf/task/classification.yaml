# Cross-entropy and accuracy
name: classification
loss: null
class_weights: none
