# The update that is nearest to its neighbours (Blanchard et al., 2017)
name: krum
byzantine: null
keep: 1
mixing: null
bucketing: null
