# Cross-entropy and accuracy
name: classification
