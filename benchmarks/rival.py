"""What the pfl script and the hand loop share. Each runs under torchrun as: SCRIPT ASSIGNMENT."""

import os

import networks
import numpy as np
import torch
from torch_gate import torch_gate
from workloads import Assignment


class Rival:
    def __init__(self) -> None:
        torch.set_num_threads(1)
        self.assignment, self.rank = Assignment.given(), int(os.environ["RANK"])
        self.device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
        self.module = getattr(networks, self.assignment.network)()
        weights = self.assignment.first_weights()
        self.module.load_state_dict({key: torch.from_numpy(value) for key, value in weights.items()})
        self.module.to(self.device)
        self._arrays = {
            key: torch.from_numpy(value).to(self.device) for key, value in np.load(self.assignment.data).items()
        }
        sizes = self._arrays["client"].bincount().tolist()
        self.clients = list(zip(self._arrays["x"].split(sizes), self._arrays["y"].split(sizes), strict=True))
        self.test = self._arrays["x_test"], self._arrays["y_test"]
        self._rounds = 0
        self._gate = torch_gate(self.assignment.turn, all_ranks=True) if self.assignment.turn else None

    def round_ended(self) -> None:
        self._rounds += 1
        if self._gate:
            self._gate.round_ended()
        elif self.rank == 0:
            print(f"round {self._rounds}/{self.assignment.rounds}", flush=True)

    @torch.no_grad()
    def finish(self) -> None:
        if self.rank == 0:
            self.module.eval()
            guesses = torch.cat([self.module(x).argmax(1) for x in self._arrays["x_test"].split(100)])
            accuracy = (guesses == self._arrays["y_test"]).float().mean().item()
            print(f"finished: test/accuracy {accuracy:.4f}", flush=True)
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
