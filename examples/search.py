"""A search with Optuna, which prunes the trials that fall behind on validation data. Needs: pip install optuna"""

import optuna

import simulator


class Pruning(simulator.Callback):
    def __init__(self, trial):
        self.trial = trial

    def on_round(self, metrics):
        self.trial.report(metrics["val/accuracy"], metrics["round"])
        if self.trial.should_prune():
            raise optuna.TrialPruned


def objective(trial):
    lr = trial.suggest_float("local.lr", 1e-3, 0.3, log=True)
    mu = trial.suggest_float("algorithm.mu", 1e-3, 1, log=True)
    result = simulator.run(
        f"+experiment=fedprox data.val_fraction=0.1 rounds=12 local.epochs=2 local.lr={lr} algorithm.mu={mu}",
        callbacks=[Pruning(trial)],
    )
    return result.summary["val/accuracy"]  # Never a test score.


study = optuna.create_study(
    direction="maximize",
    sampler=optuna.samplers.TPESampler(seed=0),
    pruner=optuna.pruners.MedianPruner(n_startup_trials=2, n_warmup_steps=3),
)
study.optimize(objective, n_trials=8)
print("best:", study.best_params, study.best_value)
