# Tramèr and Boneh's small network for DP-SGD
name: tanh_cnn
