"""Digits with planted clusters: client k sees its pictures turned by k quarter turns."""

import numpy as np
from sklearn.datasets import load_digits


def digits(clients=40):
    x, y = load_digits(return_X_y=True)
    client = np.random.default_rng(0).permutation(len(y)) % clients
    turned = [np.rot90(picture.reshape(8, 8), k) for picture, k in zip(x / 16, client, strict=True)]
    return np.array(turned, np.float32), y, client
