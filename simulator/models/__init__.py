"""The built-in models, which size themselves from the data, and the user's own."""

from simulator.models.architecture import CustomModel
from simulator.models.convolutional import Cnn, EmnistCnn, FedPacCnn, LeNet5, PflLibCnn
from simulator.models.ctpn import Ctpn
from simulator.models.dense import Linear, Mlp
from simulator.models.language import CharLstm, Transformer
from simulator.models.resnet import ResNet, ResNet8
from simulator.models.unet import UNet
from simulator.models.wide_resnet import WideResNet

MODELS = {
    "mlp": Mlp,
    "linear": Linear,
    "lenet5": LeNet5,
    "cnn": Cnn,
    "fedpac_cnn": FedPacCnn,
    "pfllib_cnn": PflLibCnn,
    "emnist_cnn": EmnistCnn,
    "resnet8": ResNet8,
    "resnet18": ResNet,
    "resnet20": ResNet,
    "resnet56": ResNet,
    "resnet110": ResNet,
    "wide_resnet": WideResNet,
    "char_lstm": CharLstm,
    "transformer": Transformer,
    "unet": UNet,
    "ctpn": Ctpn,
    "custom": CustomModel,
}
