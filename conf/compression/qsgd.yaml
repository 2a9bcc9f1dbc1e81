# Unbiased random rounding (Alistarh et al., 2017)
name: qsgd
levels: 7
bucket: 512
