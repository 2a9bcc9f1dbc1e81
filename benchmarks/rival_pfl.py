"""FedAvg in pfl, set up for speed.

Its users' data sets are tensors on the device and built once; it evaluates no user, logs nothing and doesn't shuffle.
It steps with torch's fused optimisers, and balances unequal users over the ranks where they are unequal.
"""

import functools
import itertools

import numpy as np
import torch
import torch.nn.functional as F
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.algorithm.fedprox import FedProx, FedProxParams
from pfl.algorithm.scaffold import SCAFFOLD, SCAFFOLDParams
from pfl.callback.base import TrainingProcessCallback
from pfl.callback.central_evaluation import CentralEvaluationCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.user_state import InMemoryUserStateStorage
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from rival import Rival

SCORED_AT_ONCE = 250


def main() -> None:
    rival = Rival()
    module, assignment = rival.module, rival.assignment
    module.loss = lambda x, y: F.cross_entropy(module(x), y)

    @torch.no_grad()
    def scores(x, y):
        output = module(x)
        sums = {"loss": F.cross_entropy(output, y, reduction="sum"), "accuracy": (output.argmax(1) == y).sum()}
        return {name: Weighted(total.item(), len(y)) for name, total in sums.items()}

    module.metrics = scores if assignment.scores else lambda x, y: {}
    users = [Dataset(tensors, user_id=str(k)) for k, tensors in enumerate(rival.clients)]
    sizes = {k: len(user) for k, user in enumerate(users)}

    np.random.seed(0)
    draws = [np.random.choice(len(users), assignment.cohort, replace=False) for _ in range(assignment.rounds)]
    sampler = itertools.cycle(np.concatenate(draws).tolist()).__next__
    data = FederatedDataset(users.__getitem__, sampler, sizes if len(set(sizes.values())) > 1 else None)

    class Clock(TrainingProcessCallback):
        def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
            rival.round_ended()
            return False, Metrics()

    central = (
        [CentralEvaluationCallback(Dataset(rival.test), NNEvalHyperParams(SCORED_AT_ONCE))] if assignment.scores else []
    )
    schedule = {"evaluation_frequency": 10**9, "train_cohort_size": assignment.cohort, "val_cohort_size": 0}
    algorithm, settings = FederatedAveraging(), NNAlgorithmParams(assignment.rounds, **schedule)
    if assignment.mu:
        algorithm, settings = FedProx(), FedProxParams(assignment.rounds, **schedule, mu=assignment.mu)
    if assignment.algorithm == "scaffold":
        own = {"use_gradient_as_control_variate": False, "user_state_storage": InMemoryUserStateStorage()}
        algorithm, settings = SCAFFOLD(), SCAFFOLDParams(assignment.rounds, **schedule, population=len(users), **own)
    kind = {"sgd": functools.partial(torch.optim.SGD, momentum=assignment.momentum), "adam": torch.optim.Adam}
    local = functools.partial(kind[assignment.optimizer], weight_decay=assignment.weight_decay, fused=True)
    algorithm.run(
        settings,
        SimulatedBackend(data, None, postprocessors=[WeightByDatapoints()]),
        PyTorchModel(module, local, torch.optim.SGD(module.parameters(), 1.0)),
        NNTrainHyperParams(
            local_num_epochs=1,
            local_learning_rate=assignment.lr,
            local_batch_size=assignment.batch,
            local_max_grad_norm=assignment.clip,
        ),
        NNEvalHyperParams(local_batch_size=None),
        callbacks=[*central, Clock()],
        send_metrics_to_platform=False,
    )
    rival.finish()


if __name__ == "__main__":
    main()
