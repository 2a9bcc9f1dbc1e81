# The task that the data implies
name: auto
loss: null
class_weights: none
