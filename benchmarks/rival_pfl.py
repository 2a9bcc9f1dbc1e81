"""FedAvg in pfl, set up for speed.

Its users' data sets are tensors on the device and built once; it evaluates nothing, logs nothing and doesn't shuffle.
It steps with torch's fused SGD, and balances unequal users over the ranks where they are unequal.
"""

import functools
import itertools

import numpy as np
import torch
import torch.nn.functional as F
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel
from rival import Rival
from workloads import LR


def main() -> None:
    rival = Rival()
    module, assignment = rival.module, rival.assignment
    module.loss = lambda x, y: F.cross_entropy(module(x), y)
    module.metrics = lambda x, y: {}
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

    FederatedAveraging().run(
        NNAlgorithmParams(
            assignment.rounds, evaluation_frequency=10**9, train_cohort_size=assignment.cohort, val_cohort_size=0
        ),
        SimulatedBackend(data, None, postprocessors=[WeightByDatapoints()]),
        PyTorchModel(module, functools.partial(torch.optim.SGD, fused=True), torch.optim.SGD(module.parameters(), 1.0)),
        NNTrainHyperParams(local_num_epochs=1, local_learning_rate=LR, local_batch_size=assignment.batch),
        NNEvalHyperParams(local_batch_size=None),
        callbacks=[Clock()],
        send_metrics_to_platform=False,
    )
    rival.finish()


if __name__ == "__main__":
    main()
