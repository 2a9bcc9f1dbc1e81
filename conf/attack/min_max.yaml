# Some clients stray as far as the honest ones differ (Shejwalkar and Houmansadr, 2021)
name: min_max
fraction: 0.2
outsiders: false
direction: std
