# Some clients send the honest mean, less a few standard deviations (Baruch et al., 2019)
name: alie
fraction: 0.2
outsiders: false
z: null
