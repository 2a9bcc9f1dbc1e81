"""The built-in models, which size themselves from the data, and the user's own."""

from simulator.models.architecture import CustomModel
from simulator.models.convolutional import Cnn, LeNet5
from simulator.models.dense import Linear, Mlp
from simulator.models.resnet import ResNet

MODELS = {
    "mlp": Mlp,
    "linear": Linear,
    "lenet5": LeNet5,
    "cnn": Cnn,
    "resnet18": ResNet,
    "resnet20": ResNet,
    "resnet56": ResNet,
    "custom": CustomModel,
}
