"""What becomes of a model's outputs: the user's code gets them as they are, and ours gets logits."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from simulator.choices import Custom
from simulator.config.config import GROUPS, Config
from simulator.data.tensors import Tensors, cloned
from simulator.errors import ConfigError, one_line
from simulator.models.outputs import Output, ending_of, first_of, hand_over
from simulator.notes import Notes
from simulator.tasks.task import Supervised, TaskChoice

# These calculate with the logits before a loss sees them.
ON_LOGITS = tuple(GROUPS["algorithm"][name] for name in ("feddct", "feddf", "fedgkt", "fedlc", "heterofl"))


def with_whole_outputs(config: Config) -> Config:
    """If code of the user's gets the model's output."""
    task, algorithm = config.task, config.algorithm
    is_whole = isinstance(algorithm, Custom) or (task.has_users_loss and not isinstance(algorithm, ON_LOGITS))
    return replace(config, task=replace(task, output=Output(is_whole and isinstance(task, Supervised))))


def fitted_to_outputs(config: Config, module: nn.Module, x: Tensors, y: Tensor, outputs: int, notes: Notes) -> Config:
    """The config whose task knows what `module` returns for `x`. The task needs so many `outputs`."""
    task, is_old = config.task, config.model.is_old
    may_give_chances = isinstance(task, Supervised) and task.needs_logits and not config.model.language
    if not isinstance(task, Supervised) or not (may_give_chances or task.has_users_loss):
        return config
    hand_over(module, None)
    in_evaluation, in_training = (module.train(mode)(cloned(x)) for mode in (False, True))
    if task.needs_logits:
        before, after = (ending_of(first_of(each), task.class_axis) for each in (in_evaluation, in_training))
        task = replace(task, output=replace(task.output, endings=(before, after), axis=task.class_axis or 1))
        if ending := after or before:
            notes.info(f"the model ends in a {ending}, which is undone for the cross-entropy and the scores")
        if is_old and after and not isinstance(config.algorithm, Custom) and (not task.loss or task.loss_takes_logits):
            notes.trained_wrongly("it took the model's probabilities for logits")
        if not is_old:
            _check_order(in_evaluation, task.class_axis or 1, outputs)
    if task.has_users_loss:
        task = _fitted_loss(task, in_training, y, is_old, notes)
        needs_own = task.loss_gets_all or (task.output.endings[1] and not task.loss_takes_logits)
        if needs_own and not task.output.is_whole:
            raise ConfigError(
                f"{task.loss_setting}: would get other outputs than the model's, since "
                f"algorithm={config.algorithm.name} works on one tensor of logits. Let the model return that"
            )
    if not isinstance(in_training, Tensor) and not task.loss_gets_all and not isinstance(config.algorithm, Custom):
        notes.info(f"the model returns a {type(in_training).__name__}, of which the loss takes the first or the logits")
    hand_over(module, task.output)
    return replace(config, task=task)


def output_of_trained(task: TaskChoice, module: nn.Module, x: Tensors) -> Output:
    """For a module that only predicts."""
    if not (isinstance(task, Supervised) and task.needs_logits):
        return Output()
    with torch.enable_grad():
        ending = ending_of(first_of(hand_over(module, None).eval()(cloned(x))), task.class_axis)
    return Output(endings=(ending, ending), axis=task.class_axis or 1)


def _check_order(output: Any, axis: int, outputs: int) -> None:
    """Refuse a tuple whose first part is plainly not the scores, as in (features, logits)."""
    parts = output if isinstance(output, tuple | list) else ()
    fits = [isinstance(part, Tensor) and part.dim() > 1 and part.shape[axis] == outputs for part in parts]
    if any(fits) and not fits[0] and parts[0].dim() > 1 and parts[0].shape[axis] > outputs:
        raise ConfigError(
            f"model: the first of its outputs is scored, but that has shape {tuple(parts[0].shape)}, and another "
            f"has the data's {outputs} classes. Return the logits first, or in a dictionary under `logits`"
        )


def _fitted_loss(task: Supervised, output: Any, y: Tensor, is_old: bool, notes: Notes) -> Supervised:
    """A loss gets all of several outputs, unless it can take nothing but the first."""
    losses: dict[bool, Tensor] = {}
    errors: list[Exception] = []
    for gets_all in (False,) if isinstance(output, Tensor) else (True, False):
        try:
            whole = replace(task, loss_gets_all=gets_all, output=replace(task.output, is_whole=True))
            losses[gets_all] = whole.losses(output, y)
        except Exception as error:
            errors.append(error)
    if not losses:
        if isinstance(errors[0], ConfigError):
            raise errors[0]
        raise ConfigError(f"{task.loss_setting}: fails on a batch: {one_line(errors[0])}") from errors[0]
    if is_old and len(losses) == 2 and not torch.equal(losses[True], losses[False]):
        notes.trained_wrongly(f"{task.loss_setting} got only the first of the model's outputs")
    return replace(task, loss_gets_all=True in losses)
