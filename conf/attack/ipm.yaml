# Some clients send minus the honest mean, times a scale (Xie et al., 2019)
name: ipm
fraction: 0.2
outsiders: false
scale: 0.1
