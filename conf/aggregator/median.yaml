# The median of each coordinate (Yin et al., 2018)
name: median
mixing: null
bucketing: null
