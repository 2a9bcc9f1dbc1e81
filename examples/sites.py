"""Write sites.csv: made-up patients of five hospitals, with a rare outcome, a category and missing values."""

import csv

import numpy as np

rng = np.random.default_rng(0)
with open("sites.csv", "w", newline="") as file:
    table = csv.writer(file)
    table.writerow(["site", "patient", "age", "lactate", "ward", "outcome"])
    for patient in range(1500):
        site, ward = rng.integers(5), rng.choice(["general", "surgical", "intensive"])
        age = round(rng.normal(55 + 4 * site, 12))
        for _ in range(rng.integers(1, 4)):
            lactate = rng.lognormal(0.4, 0.5)
            risk = 0.05 * (age - 60) + 1.2 * lactate + (ward == "intensive") - 5.5
            outcome = "died" if rng.logistic() < risk else "survived"
            table.writerow([f"hospital {site}", patient, age, f"{lactate:.1f}" * (rng.random() > 0.1), ward, outcome])
