"""Tasks: a loss and the scores that go with it."""

from simulator.tasks.classification import Classification

# Every source so far has class labels, so that is what `auto` implies.
TASKS = {"auto": Classification, "classification": Classification}
