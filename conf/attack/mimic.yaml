# Some clients copy one honest client's update (Karimireddy et al., 2022)
name: mimic
fraction: 0.2
outsiders: false
