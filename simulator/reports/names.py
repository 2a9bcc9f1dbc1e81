"""What settings, choices and metrics are called: as they are typed, and in the words of a paper."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from simulator.config.config import GROUPS

METHOD = "method"
"""Stands for a run's label, or else its algorithm."""
HELD_OUT = "partition.held_out"
Settings = Mapping[str, Any]

# Any other word only gets a capital at the start of a heading.
SPELLINGS = """FedAvg FedBN FedBuff FedDCT FedDyn FedGC FedGKT FedNova FedPAC FedPer FedProx FedRep MOON SCAFFOLD SimCLR
SimSiam Ditto MNIST LEAF ICDAR NPZ CSV IID MLP CNN LSTM CTPN SGD Adam AdamW Yogi Adagrad Nesterov AMSGrad Krum QSGD
Gaussian Dirichlet FP32 FP16 BF16 AUROC AUPRC F1 IoU Dice RMSE MSE MAE kNN ResNet
FedBABU FedDF FedLC FedProto FedSAM HeteroFL IFCA pFedMe SplitFed FLTrust Bulyan ALIE IPM
APFL FedALA FedRoD FedEraser"""
WORDS = {word.lower(): word for word in SPELLINGS.split()}
WORDS |= {"cifar10": "CIFAR-10", "cifar100": "CIFAR-100", "fashion_mnist": "Fashion-MNIST", "lenet5": "LeNet-5"}
WORDS |= {f"resnet{depth}": f"ResNet-{depth}" for depth in (8, 18, 20, 56, 110)}
WORDS |= {"unet": "U-Net", "topk": "top-k", "multi_krum": "Multi-Krum", "huggingface": "Hugging Face", "r2": "R²"}
WORDS |= {"fedex_lora": "FedEx-LoRA", "ffa_lora": "FFA-LoRA", "per_fedavg": "Per-FedAvg", "qfedavg": "q-FedAvg"}
WORDS |= {"lg_fedavg": "LG-FedAvg", "ftrl": "DP-FTRL", "pfllib": "PFLlib"}
WORDS |= {"dp_sgd": "DP-SGD", "min_max": "Min-Max", "power_of_choice": "Power-of-Choice"}
WORDS |= {"lr": "learning rate", "val": "validation", "train": "training", "eval": "evaluation", "init": "initial"}
WORDS |= {"std": "standard deviation", "worst10": "of the worst 10%", "min": "least", "_target_": "class"}
WORDS |= {"alpha": "\N{GREEK SMALL LETTER ALPHA}", "beta": "β", "mu": "μ", "epsilon": "ε", "delta": "δ"}
# Their keys are clear without the section's name, unlike attack.fraction or server.lr.
IMPLIED_SECTIONS = ("algorithm", "data", "partition", "local", "system")
# Each way to split that a number defines: that key, and the heading.
PARTITIONS = {
    "dirichlet": ("partition.alpha", "Dir({})"),
    "quantity": ("partition.alpha", "sizes Dir({})"),
    "shards": ("partition.per_client", "{} shards"),
    "labels": ("partition.per_client", "{} classes"),
}
FRACTIONS = {"accuracy", "auroc", "auprc", "f1", "dice", "iou", "precision", "recall", "sensitivity", "specificity"}
FRACTIONS |= {"success"}


def shown(value: Any) -> str:
    """A setting as it would be typed."""
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return (
        value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False, default=str)
    )


def name_of(settings: Settings, key: str, in_words: bool = False) -> str:
    """A setting's value, or nothing if there is none. In any group, a custom choice is named by its class."""
    if key in (METHOD, "label"):
        unlabelled = name_of(settings, "algorithm", in_words) if key == METHOD else ""
        return str(settings.get("label") or unlabelled)
    if key not in settings:
        return ""
    value, target = settings[key], settings.get(f"{key}._target_")
    if value == "custom" and isinstance(target, str):
        return target.partition("(")[0].rpartition(".")[2]
    if in_words and (value is None or isinstance(value, bool)):
        return {None: "none", True: "yes", False: "no"}[value]
    if in_words and key in GROUPS:
        return f"no {key}" if value == "none" else _capitalised(_words(value))
    return _words(value) if in_words and key == "local.optimizer" else shown(value)


def key_in_words(key: str) -> str:
    section, _, rest = key.partition(".")
    names = rest if rest and section in IMPLIED_SECTIONS else key
    return {"partition": "split", "data": "data set", "data_hash": "data"}.get(key) or " ".join(
        map(_words, names.split("."))
    )


def heading_of(settings: Settings, keys: Sequence[str], renamed: Mapping[str, str], begins: bool = True) -> str:
    """Some settings of one section in words, as in `Dir(0.1), clients = 20`. It `begins` a heading, or follows."""
    if list(keys) == [HELD_OUT] and settings.get(HELD_OUT) is not None:
        return shown(settings[HELD_OUT])
    section, parts = keys[0].partition(".")[0], []
    present = [key for key in keys if key in settings and key != section]
    is_choice = section in GROUPS or section == METHOD
    defining, form = PARTITIONS.get(settings["partition"], ("", "")) if section == "partition" else ("", "")
    if defining and (section in keys or defining in keys or not present):
        parts, present = [form.format(shown(settings[defining]))], [key for key in present if key != defining]
    elif is_choice and (section in keys or not present):
        parts = [name_of(settings, section, in_words=True)]
        begins = begins and settings.get(section) == "none"  # A user's label or class keeps its spelling.
    elif section in keys:
        present = [section, *present]
    for key in present:
        if key == "state" and "=" in settings[key]:  # It names its own numbers.
            parts.append(settings[key].replace("=", " = ").replace(",", ", "))
            continue
        parts.append(f"{renamed.get(key) or key_in_words(key)} = {name_of(settings, key, in_words=True) or 'none'}")
    text = ", ".join(parts) or "-"
    return _capitalised(text) if begins and not text.startswith(tuple(renamed.values())) else text


def title_of(key: str) -> str:
    """A key or a metric as a heading."""
    if any(key == defining for defining, _ in PARTITIONS.values()):
        return title_of("partition")  # Its headings name the whole split.
    if "/" not in key:
        return _capitalised(key_in_words(key))
    return _capitalised(" ".join(map(_words, key.split("/"))))


def is_fraction(metric: str) -> bool:
    """Whether papers give it in per cent."""
    words = metric.rpartition("/")[2].split("_")
    return not FRACTIONS.isdisjoint(words) and "loss" not in words


def _words(name: str) -> str:
    return WORDS.get(name) or " ".join(WORDS.get(word, word) for word in name.split("_"))


def _capitalised(text: str) -> str:
    """A Greek letter is a symbol, and keeps its case, as does a name such as pFedMe."""
    return text[:1].upper() + text[1:] if text[:1].isascii() and text.partition(" ")[0].islower() else text
