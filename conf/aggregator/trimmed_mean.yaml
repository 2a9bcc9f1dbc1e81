# The mean of each coordinate without its extremes (Yin et al., 2018)
name: trimmed_mean
trim: 0.2
mixing: null
bucketing: null
