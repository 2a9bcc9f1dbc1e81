# Updates weighted by their cosine with the server's own, at its length; needs data.server_fraction (Cao et al., 2021)
name: fltrust
steps: null
mixing: null
bucketing: null
