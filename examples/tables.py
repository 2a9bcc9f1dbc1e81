"""Write two made-up tables: loads.csv, with four sites' hourly loads, and ratings.csv, with 40 users' stars."""

import numpy as np
import pandas as pd

rng = np.random.default_rng(0)

site, hour = np.indices((4, 800)).reshape(2, -1)
load = 50 + 10 * site + 15 * np.sin(2 * np.pi * (hour + 3 * site) / 24) + rng.normal(0, 2, len(hour))
pd.DataFrame({"site": site, "time": hour, "load": load.round(1)}).to_csv("loads.csv", index=False)

user, item = np.nonzero(rng.random((40, 60)) < 0.7)
liking = rng.normal(size=(40, 2)) @ rng.normal(size=(2, 60))
stars = (3 + 0.7 * liking[user, item] + rng.normal(0, 0.2, len(user))).clip(1, 5).round(1)
pd.DataFrame({"user": user, "item": item, "stars": stars}).to_csv("ratings.csv", index=False)
