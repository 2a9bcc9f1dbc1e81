"""Data for a model that has been trained already: in that model's form, and with no trained sample among the scored."""

from dataclasses import replace

import numpy as np

from simulator.config.config import Config
from simulator.data.checks.copies import among_trained, trained_keys, without_trained
from simulator.data.description import Description, places_among, with_classes
from simulator.data.federated import BY_CLIENT, FederatedData, Split
from simulator.data.partitions.partition import Iid, Natural
from simulator.data.samples import Source
from simulator.data.splitting import federate
from simulator.errors import ConfigError
from simulator.job.resume import PreviousRun
from simulator.notes import Notes
from simulator.runs.trained import Trained


def trained_model(config: Config, previous: PreviousRun | None) -> Trained | None:
    """The model whose encoding, classes and scaling the data takes, if there is one."""
    if previous is None or previous.checkpoint is None:
        return None if config.init_weights is None else Trained.of_weights(config.init_weights)
    if previous.trained or config.init_weights is None or previous.checkpoint.is_old:
        return previous.trained
    own = Trained.of_run(previous.path)
    return replace(own, keys=None) if own else Trained.of_weights(config.init_weights)


def record_of(config: Config, data: FederatedData, earlier: tuple[np.ndarray, ...]) -> Trained:
    """A benchmark's samples are not recorded, since they can be read again."""
    keys = None if config.data.has_official_split else trained_keys(data)
    return Trained(Description.of(data), keys, earlier, data.names if isinstance(config.partition, Natural) else None)


def with_trained_classes(source: Source, description: Description, goes_on_training: bool, notes: Notes) -> Source:
    """A model that goes on training may be given other classes, as its new task."""
    if not description.classes or source.splits["train"].target is not None:
        return source
    if goes_on_training and places_among(source.class_labels(), [*description.classes, source.unlabelled]).min() < 0:
        notes.info("the data has other classes than the first weights were trained for, and keeps its own")
        return source
    return replace(with_classes(source, description.classes, "the trained model"), order=tuple(description.classes))


def for_first_weights(
    data: FederatedData, config: Config, trained: Trained, notes: Notes
) -> tuple[FederatedData, bool]:
    """Also whether the data has taken the weights' scaling."""
    if getattr(config.data, "resplit", None) and not trained.all_keys:
        raise ConfigError(
            f"data.resplit: draws test samples from the training set, and init_weights={config.init_weights} has no "
            "record of the samples that it was trained on. Keep the official split"
        )
    data, description = without_trained(data, trained.all_keys, notes), trained.description
    shift = (description.scaling or {}).get("shift", 0)
    is_standardised = isinstance(shift, dict) or np.ndim(shift) > 0
    if BY_CLIENT in (description.scaling or {}) and not data.client_scaling:
        raise ConfigError(
            f"init_weights={config.init_weights}: was trained with data.normalize=by_client. Say so here too"
        )
    if data.client_scaling:
        return data, False
    if not is_standardised and (config.rounds or not config.data.normalize):
        return data, False
    if is_standardised and not is_like(data, description):
        notes.info("the samples are of another kind than the first weights were trained on, so they are scaled anew")
        return data, False
    notes.info(f"the data is scaled as it was for {config.init_weights}")
    return data.with_scaling(description.scaling, f"init_weights={config.init_weights}"), True


def is_like(data: FederatedData, description: Description) -> bool:
    """Whether both are bytes or neither is, since pixels of 0 to 255 can't take the scaling of those of 0 to 1."""
    return (description.sample.get("dtype", str(data.x.dtype)) == "uint8") == (data.x.dtype == np.uint8)


def for_scoring(config: Config, source: Source, previous: PreviousRun, notes: Notes) -> FederatedData:
    """Other data than the run's own. All of it is scored, or its test split if it has one, less what was trained on."""
    trained, reader = previous.trained, replace(config.data, val_fraction=0.0, server_fraction=0.0)
    assert trained is not None
    assert previous.checkpoint is not None
    if reader.normalize == "by_client":
        raise ConfigError(
            f"the data is not that of {previous.path}, whose clients each standardise by their own rows. "
            "For other rows, use fedstack predict with --client"
        )
    needs_clients = config.algorithm.build().is_personal or bool(config.eval.finetune.epochs)
    train, test = source.splits["train"], source.splits.get("test", source.splits["train"])
    if needs_clients:
        labels = source.class_labels()
        if trained.keys is not None:
            train = train[among_trained(replace(train, y=np.searchsorted(labels, train.y)), labels, trained.keys)]
        if train.client is None or trained.clients is None or not len(names := np.unique(train.client)):
            raise _other_clients(previous)
        if test.client is not None and not np.isin(test.client, names).all():
            notes.info("the samples of clients that the run doesn't know are not scored")
            test = test[np.isin(test.client, names)]
    partition = Natural(None, name="natural") if needs_clients else Iid(None, 1, name="iid")
    splits = {"train": train, "test": test}
    splits = splits if needs_clients else {name: replace(samples, client=None) for name, samples in splits.items()}
    data = federate(replace(source, splits=splits), reader, partition, 0, Notes(), mends=False)
    if not is_like(data, trained.description):
        raise ConfigError(f"the samples are {data.x.dtype}, and {previous.path} was trained on another kind")
    data = without_trained(replace(data, server_rows=data.rows[:1]), trained.all_keys, notes)
    if needs_clients:
        data = config.attack.joining(data, config.seed)
        if data.names.tolist() != np.asarray(trained.clients).tolist():
            raise _other_clients(previous)
        return data
    # No client trains, but the algorithm's state may need as many as the run had.
    clients, scored = previous.checkpoint.manifest["data"]["clients"], data.held_out["test"]
    return replace(
        data,
        rows=np.arange(2 * clients) % len(data.rows),
        offsets=2 * np.arange(clients + 1),
        names=np.arange(clients),
        held_out={"test": Split(scored.x, scored.y, np.full(len(scored.y), -1), scored.target, scored.index)},
    )


def _other_clients(previous: PreviousRun) -> ConfigError:
    return ConfigError(
        f"the data is not that of {previous.path}, whose models belong to its clients. Scoring them takes the same "
        "clients with their training rows, and a run in which none was unseen. For other rows, use fedstack predict"
    )
