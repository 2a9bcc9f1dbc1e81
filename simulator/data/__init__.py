"""Readers and partitioners: from a source to samples indexed by client."""

from simulator.data.cifar import Cifar
from simulator.data.digits import Digits
from simulator.data.dominant import Dominant
from simulator.data.icdar import Icdar
from simulator.data.mnist import Mnist
from simulator.data.npz import Npz
from simulator.data.partitions import Dirichlet, Iid, Natural, Quantity, Shards
from simulator.data.rendered_text import RenderedText
from simulator.data.synthetic import Synthetic

READERS = {
    "digits": Digits,
    "synthetic": Synthetic,
    "mnist": Mnist,
    "fashion_mnist": Mnist,
    "cifar10": Cifar,
    "cifar100": Cifar,
    "npz": Npz,
    "icdar": Icdar,
    "rendered_text": RenderedText,
}
PARTITIONS = {
    "iid": Iid,
    "dirichlet": Dirichlet,
    "shards": Shards,
    "quantity": Quantity,
    "dominant": Dominant,
    "natural": Natural,
}
