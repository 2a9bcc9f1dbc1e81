"""The gate for contenders that use torch."""

from typing import Any

import torch
import torch.distributed as dist
from gate import Gate, next_word


def torch_gate(turn: int, all_ranks: bool) -> Gate:
    return Gate(turn, _settle_together, _ask_together) if all_ranks else Gate(turn, _settle)


class Callback:
    """fedstack's gate."""

    def __init__(self, turn: int) -> None:
        self._gate = torch_gate(turn, all_ranks=False)

    def on_round(self, metrics: dict[str, Any]) -> None:
        self._gate.round_ended()


def _settle() -> dict[str, float]:
    if not torch.cuda.is_available():
        return {}
    torch.cuda.synchronize()
    sizes = {
        "used": torch.cuda.memory_allocated(),
        "reserved": torch.cuda.memory_reserved(),
        "peak used": torch.cuda.max_memory_allocated(),
        "peak reserved": torch.cuda.max_memory_reserved(),
    }
    return {kind: size / 1e6 for kind, size in sizes.items()}


def _settle_together() -> dict[str, float]:
    own = _settle()
    totals = torch.tensor([0.0, *own.values()])  # Never empty, so that the ranks always meet.
    dist.all_reduce(totals)
    return dict(zip(own, totals[1:].tolist(), strict=True))


def _ask_together(report: str) -> str:
    """The other ranks wait too, or they would start on the next round during another contender's turn."""
    finishes = torch.tensor([float(dist.get_rank() == 0 and next_word(report) == "finish")])
    dist.broadcast(finishes, 0)
    return "finish" if finishes.item() else "turn"
