# Krum again and again, then each coordinate's mean around the median (El Mhamdi et al., 2018)
name: bulyan
byzantine: null
mixing: null
bucketing: null
