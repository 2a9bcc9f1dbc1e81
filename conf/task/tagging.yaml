# Cross-entropy of a class for each token or node, where -100 is no label
name: tagging
loss: null
