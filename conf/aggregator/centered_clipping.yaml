# The mean of updates that are clipped around the last result (Karimireddy et al., 2021)
name: centered_clipping
radius: auto
iterations: 3
mixing: null
bucketing: null
