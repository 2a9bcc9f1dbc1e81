"""Tasks: a loss and the scores that go with it."""

from simulator.tasks.classification import Classification
from simulator.tasks.contrastive import SimClr, SimSiam
from simulator.tasks.text.detection import TextDetection

TASKS = {
    "auto": Classification,
    "classification": Classification,
    "text_detection": TextDetection,
    "simclr": SimClr,
    "simsiam": SimSiam,
}
