"""A run's model in the form that `peft` loads: an adapter for the base model as it was published."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from simulator.algorithms.adapters import find_adapters
from simulator.job.job import Job
from simulator.job.model import build_model
from simulator.models import building
from simulator.models.language.published import quietly
from simulator.models.weight_files import read_weights
from simulator.runs import folder
from simulator.runs.files import writing


def has_adapters(module: nn.Module) -> bool:
    return hasattr(module, "peft_config") and hasattr(module, "save_pretrained")


@torch.no_grad()
def on_first_base(job: Job, weights: Mapping[str, Tensor]) -> Any:
    """A new module that computes what these weights do, and whose `save_pretrained` keeps all of that.

    What a run has added to frozen weights goes into their adapters, whose rank grows as far as that takes. If other
    frozen weights have changed, the adapters are merged in.
    """
    module: Any = building.unwrapped(build_model(job.config, job.data, job.model.classes)).eval()
    frozen = {name: p for name, p in module.named_parameters() if not p.requires_grad and "lora_" not in name}
    changed = {name for name in frozen.keys() & weights.keys() if not torch.equal(frozen[name], weights[name].cpu())}
    adapters = find_adapters(module)
    bases = [each.base for each in adapters]
    fits = changed <= set(bases) and len(set(bases)) == len(bases) and not any("magnitude" in name for name in weights)
    module.load_state_dict({n: w for n, w in weights.items() if not (fits and n in changed)}, strict=False)
    if not changed:
        return module
    if not fits:
        return module.merge_and_unload()
    factors, rank = {}, 1
    for each in adapters:
        base = frozen[each.base].float()
        added = weights.get(each.base, base).cpu().float() - base
        own = {name: module.get_parameter(name) for name in (each.a, each.b)}
        left, values, right = torch.linalg.svd(each.oriented(added + each.product(own)), full_matrices=False)
        # Less than this is the rounding of the base's own numbers.
        rank = max(rank, int((values > torch.finfo().eps * base.norm()).sum()))
        factors[each] = left * values, right
    for each, (left, right) in factors.items():
        lacking = max(rank - len(right), 0)
        module.get_parameter(each.a).data = nn.functional.pad(right[:rank], (0, 0, 0, lacking)).contiguous()
        module.get_parameter(each.b).data = nn.functional.pad(left[:, :rank], (0, lacking)).contiguous()
        layer = module.get_submodule(each.a.rpartition(".lora_A.")[0])
        layer.r, layer.lora_alpha = dict.fromkeys(layer.r, rank), dict.fromkeys(layer.r, rank)
        layer.scaling = dict.fromkeys(layer.r, 1.0)
    for config in module.peft_config.values():
        vars(config).update(r=rank, lora_alpha=rank, rank_pattern={}, alpha_pattern={}, use_rslora=False)
    return module


def save_adapters(job: Job, run: Path, shared: Mapping[str, Tensor] | None) -> None:
    """That of the global weights, if there are any, and that of each client with a model of its own."""
    for name in (folder.ADAPTER, folder.MERGED):
        shutil.rmtree(run / name, ignore_errors=True)  # Those of an earlier best round.
    if shared is not None:
        module = on_first_base(job, shared)
        _save(module, run / (folder.ADAPTER if has_adapters(module) else folder.MERGED))
    if files := sorted((run / folder.PERSONAL).glob("*.safetensors")):
        module = building.unwrapped(job.module())
        module.load_state_dict(shared or {}, strict=False)
        for file in files:
            module.load_state_dict(read_weights(str(file), str(file)), strict=False)
            _save(module, run / folder.ADAPTER / folder.PERSONAL / file.stem)


def _save(module: Any, path: Path) -> None:
    # Left to itself, peft would ask the hub whether the vocabulary has changed.
    with writing(path), quietly():
        module.save_pretrained(path, **({"save_embedding_layers": False} if has_adapters(module) else {}))
