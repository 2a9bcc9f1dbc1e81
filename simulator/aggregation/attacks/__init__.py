"""What a fixed share of the clients does to harm the model. They are the same in every round."""

from simulator.aggregation.attacks.alie import Alie
from simulator.aggregation.attacks.attack import AttackChoice
from simulator.aggregation.attacks.backdoor import Backdoor
from simulator.aggregation.attacks.custom import CustomAttack
from simulator.aggregation.attacks.flips import LabelFlip, Scale, SignFlip
from simulator.aggregation.attacks.ipm import Ipm
from simulator.aggregation.attacks.min_max import MinMax

ATTACKS = {
    "none": AttackChoice,
    "label_flip": LabelFlip,
    "sign_flip": SignFlip,
    "scale": Scale,
    "alie": Alie,
    "ipm": Ipm,
    "min_max": MinMax,
    "backdoor": Backdoor,
    "custom": CustomAttack,
}
