# The mean, by samples held
name: mean
weighting: samples
