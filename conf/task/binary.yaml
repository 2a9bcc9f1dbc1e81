# One logit for two classes: binary cross-entropy, accuracy and AUROC
name: binary
loss: null
class_weights: none
