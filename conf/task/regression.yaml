# Squared error, for labels that are quantities
name: regression
loss: null
