"""Readers and partitioners: from a source to samples indexed by client."""

from simulator.data.cifar import Cifar
from simulator.data.custom import CustomData
from simulator.data.digits import Digits
from simulator.data.dominant import Dominant
from simulator.data.huggingface import HuggingFace
from simulator.data.icdar import Icdar
from simulator.data.image_folder import ImageFolder
from simulator.data.leaf import Leaf
from simulator.data.mnist import Mnist
from simulator.data.npz import Npz
from simulator.data.partition_file import FromFile
from simulator.data.partitions import Dirichlet, Iid, Natural, Quantity, Shards
from simulator.data.rendered_text import RenderedText
from simulator.data.synthetic import Synthetic
from simulator.data.tables.reader import Csv
from simulator.data.text import Text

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
    "huggingface": HuggingFace,
    "custom": CustomData,
}
PARTITIONS = {
    "iid": Iid,
    "dirichlet": Dirichlet,
    "shards": Shards,
    "quantity": Quantity,
    "dominant": Dominant,
    "natural": Natural,
    "file": FromFile,
}
