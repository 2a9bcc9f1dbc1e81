"""Models that a server trains on its clients' features."""

from torch import Tensor, nn

from simulator import randomness
from simulator.errors import ConfigError
from simulator.models import building
from simulator.models.architecture import CustomModel
from simulator.models.networks.dense import classifier
from simulator.models.networks.resnet import bottlenecks
from simulator.models.tying import tie

DENSE_WIDTH = 256


def server_model(target: str | None, blocks: int, features: Tensor, classes: int, seed: int) -> nn.Module:
    """The user's `target`, or else by the features' shape: three stages of `blocks` bottlenecks, or two dense layers.

    Six blocks on 16 channels are FedGKT's ResNet-55.
    """
    randomness.seed_globals(randomness.key(seed, "server model"), features.device)
    shape = tuple(features.shape[1:])
    try:
        if target is not None:
            module = tie(CustomModel(target, {}).build(shape, classes))
        elif len(shape) == 3:
            module = bottlenecks([], shape[0], (16, 32, 64), blocks, classes)
        else:
            module = classifier([], [features[0].numel(), DENSE_WIDTH, DENSE_WIDTH], classes)
        output = building.try_out(module, features)
        building.check_trainable(module)
    except ConfigError as error:
        raise ConfigError(f"algorithm.server_target: {str(error).partition(': ')[2]}") from None
    if not isinstance(output, Tensor) or output.shape != (len(features), classes):
        raise ConfigError(f"algorithm.server_target={target}: must map features of shape {shape} to {classes} scores")
    return module
