"""Tasks: a loss and the scores that go with it."""

from simulator.tasks.classification import Classification
from simulator.tasks.contrastive import SimClr, SimSiam
from simulator.tasks.custom import CustomTask
from simulator.tasks.logits import Binary, MultiLabel
from simulator.tasks.next_token import NextToken
from simulator.tasks.regression import Regression
from simulator.tasks.segmentation import Segmentation
from simulator.tasks.text.detection import TextDetection

TASKS = {
    "auto": Classification,
    "classification": Classification,
    "binary": Binary,
    "multi_label": MultiLabel,
    "segmentation": Segmentation,
    "regression": Regression,
    "next_token": NextToken,
    "text_detection": TextDetection,
    "simclr": SimClr,
    "simsiam": SimSiam,
    "custom": CustomTask,
}
