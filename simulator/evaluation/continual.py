"""Continual learning's scores: Lopez-Paz and Ranzato (arXiv 1706.08840), and Chaudhry et al. (arXiv 1801.10112)."""

import numpy as np


def continual_scores(rows: list[list[float | None]], name: str, sign: int) -> dict[str, float]:
    """`rows[i][j]` is the score on stage j after stage i, or None. `sign` is -1 if a lower score is better.

    Whichever way the score goes, forgetting is a loss and backward transfer a gain.
    """
    matrix = np.array([row[: len(rows)] for row in rows], float)
    known = np.flatnonzero(~np.isnan(matrix.diagonal()) & ~np.isnan(matrix[-1]))
    scores = {f"stream/final_{name}": matrix[-1, known].mean()} if len(known) else {}
    if len(earlier := known[known < len(rows) - 1]):
        signed = sign * matrix
        scores["stream/forgetting"] = np.mean([np.nanmax(signed[j:-1, j]) - signed[-1, j] for j in earlier])
        scores["stream/backward_transfer"] = (signed[-1] - signed.diagonal())[earlier].mean()
    return {key: float(value) for key, value in scores.items()}
