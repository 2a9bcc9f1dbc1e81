"""One file a source of data, and what they share."""

from simulator.data.sources.cifar import Cifar
from simulator.data.sources.csv import Csv
from simulator.data.sources.custom import CustomData
from simulator.data.sources.digits import Digits
from simulator.data.sources.huggingface import HuggingFace
from simulator.data.sources.icdar import Icdar
from simulator.data.sources.image_folder import ImageFolder
from simulator.data.sources.leaf import Leaf
from simulator.data.sources.mnist import Mnist
from simulator.data.sources.npz import Npz
from simulator.data.sources.rendered_text import RenderedText
from simulator.data.sources.shapes import Shapes
from simulator.data.sources.synthetic import Synthetic
from simulator.data.sources.text import Text

READERS = {
    "digits": Digits,
    "synthetic": Synthetic,
    "mnist": Mnist,
    "fashion_mnist": Mnist,
    "cifar10": Cifar,
    "cifar100": Cifar,
    "npz": Npz,
    "csv": Csv,
    "leaf": Leaf,
    "image_folder": ImageFolder,
    "text": Text,
    "icdar": Icdar,
    "rendered_text": RenderedText,
    "shapes": Shapes,
    "huggingface": HuggingFace,
    "custom": CustomData,
}
