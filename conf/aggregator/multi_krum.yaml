# The mean of the updates that are nearest to their neighbours (Blanchard et al., 2017)
name: multi_krum
byzantine: null
keep: null
mixing: null
bucketing: null
