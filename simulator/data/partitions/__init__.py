"""Ways to divide the samples among clients."""

from simulator.data.partitions.custom import CustomPartition
from simulator.data.partitions.dominant import Dominant
from simulator.data.partitions.file import FromFile
from simulator.data.partitions.labels import Labels
from simulator.data.partitions.partition import Auto, Dirichlet, Iid, Natural, Quantity, Shards

PARTITIONS = {
    "auto": Auto,
    "iid": Iid,
    "dirichlet": Dirichlet,
    "shards": Shards,
    "labels": Labels,
    "quantity": Quantity,
    "dominant": Dominant,
    "natural": Natural,
    "file": FromFile,
    "custom": CustomPartition,
}
