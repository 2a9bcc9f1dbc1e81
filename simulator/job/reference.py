"""The first model's score of every sample, for a task whose loss compares with that."""

from dataclasses import replace

import numpy as np
import torch

from simulator.data.columns import Tree
from simulator.data.federated import FederatedData
from simulator.engine.batches.loader import Loader
from simulator.engine.weights import on_device
from simulator.evaluation.pooled import in_chunks
from simulator.job.job import Job
from simulator.job.model import restore_model
from simulator.runtime.group import Group
from simulator.tasks.dpo import REFERENCE, Dpo


def with_reference(job: Job, group: Group, device: torch.device, chunk: int) -> FederatedData:
    """The job's data, with those scores among its targets. The ranks share the work, in fixed chunks."""
    task, data = job.config.task, job.data
    if not isinstance(task, Dpo):
        return data
    module = on_device(restore_model(job.config, data, replace(job.model, tensors=job.model.reference)), device).eval()

    @torch.no_grad()
    def scored(split: str, target: object, rows: np.ndarray) -> Tree:
        assert isinstance(target, Tree)
        loader, chunks, scores = Loader(data, device, split), in_chunks(rows, chunk), np.zeros((len(target), 2), "f")

        def own_share() -> list[np.ndarray]:
            batches = (batch for own in chunks[group.rank :: group.size] for batch in loader.chunks(own, chunk))
            return [task.log_likelihoods(task.logits(module(x)), y).cpu().numpy() for x, y in batches]

        for rank, found in enumerate(group.together(own_share) if len(rows) else ()):
            for own, values in zip(chunks[rank :: group.size], found, strict=True):
                scores[own] = values
        return Tree(target.columns | {(REFERENCE,): scores})

    splits = {n: replace(own, target=scored(n, own.target, np.arange(len(own.y)))) for n, own in data.held_out.items()}
    return replace(data, target=scored("train", data.target, np.union1d(data.rows, data.server_rows)), held_out=splits)
