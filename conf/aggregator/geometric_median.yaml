# The point with the least sum of distances to the updates (Pillutla et al., 2019)
name: geometric_median
iterations: 1000
smoothing: 1.0e-5
mixing: null
bucketing: null
