# A logit for each column of 0 and 1: binary cross-entropy, F1 and AUROC
name: multi_label
loss: null
