# Multinomial logistic regression
name: linear
