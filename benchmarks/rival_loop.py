"""FedAvg as a careful person writes it without a framework: manual SGD, and one all-reduce a round."""

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from rival import Rival
from workloads import LR


def main() -> None:
    rival = Rival()
    dist.init_process_group("gloo")
    parameters = list(rival.module.parameters())
    weights = [p.data for p in parameters]
    start = [w.clone() for w in weights]
    total = torch.zeros(sum(w.numel() for w in weights), device=rival.device)
    sums = [part.view_as(w) for part, w in zip(total.split([w.numel() for w in weights]), weights, strict=True)]
    rng = np.random.default_rng(0)
    for _ in range(rival.assignment.rounds):
        cohort = [rival.clients[k] for k in rng.choice(len(rival.clients), rival.assignment.cohort, replace=False)]
        cohort.sort(key=lambda client: len(client[1]))
        samples = sum(len(y) for _, y in cohort)
        total.zero_()
        for x, y in cohort[rival.rank :: dist.get_world_size()]:
            for rows in torch.randperm(len(y), device=rival.device).split(rival.assignment.batch):
                gradients = torch.autograd.grad(F.cross_entropy(rival.module(x[rows]), y[rows]), parameters)
                torch._foreach_add_(weights, gradients, alpha=-LR)
            torch._foreach_add_(sums, weights, alpha=len(y) / samples)
            torch._foreach_copy_(weights, start)
        dist.all_reduce(total)
        torch._foreach_copy_(start, sums)
        torch._foreach_copy_(weights, sums)
        rival.round_ended()
    rival.finish()


if __name__ == "__main__":
    main()
