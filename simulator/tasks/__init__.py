"""Tasks: a loss and the scores that go with it."""

from dataclasses import replace

from simulator.errors import require
from simulator.tasks.classification import Classification
from simulator.tasks.contrastive import SimClr, SimSiam
from simulator.tasks.next_token import NextToken
from simulator.tasks.regression import Regression
from simulator.tasks.task import Task
from simulator.tasks.text.detection import TextDetection

TASKS = {
    "auto": Classification,
    "classification": Classification,
    "regression": Regression,
    "next_token": NextToken,
    "text_detection": TextDetection,
    "simclr": SimClr,
    "simsiam": SimSiam,
}


def implied_task(task: Task, offered: str) -> Task:
    """What `task=auto` means for data that is for the task `offered`."""
    if task.name != "auto" or offered == "classification":
        return replace(task, name=offered) if task.name == "auto" else task
    assert isinstance(task, Classification)
    require(task.class_weights == "none", "task.class_weights", task.class_weights, f"none for {offered}")
    return (Regression if offered == "regression" else NextToken)(task.loss, name=offered)
