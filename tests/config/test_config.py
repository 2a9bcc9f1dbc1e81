"""How overrides behave, and how bad config is refused."""

import multiprocessing
import subprocess
import sys

import pytest
import yaml
from cases import NEEDS, PRESETS
from conftest import clients_of, config_of, custom, data_of

from simulator.cli.main import configure, main
from simulator.config import catalog, schema, spelling
from simulator.config.config import GROUPS, to_dict


def test_the_groups_in_conf_are_those_in_the_code():
    in_conf = {group: catalog.options(group) for group in catalog.groups() if group != "experiment"}
    assert in_conf == {group: sorted(options) for group, options in GROUPS.items()}
    assert spelling.known_keys() == {key for key, _, _ in schema.every_key()}


@pytest.mark.parametrize(
    ("word", "said"),
    [("local.lrr=1", "Did you mean local.lr?"), ("algorithm=fedprx", "fedprox?"), ("list", ""), ("--help", "")],
)
def test_a_typo_and_a_question_are_answered_without_torch(word, said):
    ended = subprocess.run([sys.executable, "-Ximporttime", "-m", "launch", word], capture_output=True, text=True)
    assert (ended.returncode, said in ended.stderr, "torch" in ended.stderr) == (2 if said else 0, True, False)


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_composes_with_every_choice(preset):
    for group, options in GROUPS.items():
        for name in options:
            path = "data.path=folder" if "icdar" in preset and group != "data" else ""
            config = config_of(f"+experiment={preset} {group}={name} {NEEDS.get(f'{group}={name}', '')} {path}")
            assert getattr(config, group).name == name or (group, name) == ("task", "auto")


@pytest.mark.parametrize("preset", [preset for preset in PRESETS if preset.endswith(("_cifar10", "_mnist", "_cnn"))])
def test_every_published_preset_runs_on_a_few_images(run, npz, preset):
    data = npz(**{key: array for key, array in clients_of([40], (3, 8, 8), 10).items() if key != "client"})
    smaller = {
        "fedpac": "partition.samples=10",
        "niid_b": "model.padded=true partition.capped=false",
        "fedgkt": "algorithm.server_epochs=1",
        **dict.fromkeys(("emnist", "hetero"), "clients_per_round=2"),
        "mcmaha": "clients_per_round=2 early_stop.metric=train/loss",
        "pfllib": "partition.min_size=1",
        "simclr": "local.epochs=1 probe.epochs=1",
    }.get(preset[:6], "")
    assert run(f"+experiment={preset} rounds=1 partition.clients=4", data, smaller).summary["status"] == "finished"


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["fedpac", "fedgkt", "feddct"])
def test_the_offline_presets_end_above_80_per_cent(run, preset):
    assert run(f"+experiment={preset} eval.every=0").summary["personal/accuracy"] > 0.8


def test_a_presets_values_belong_to_its_choice():
    assert config_of("+experiment=fedprox_synthetic algorithm=fedprox").algorithm.mu == 1
    assert to_dict(config_of("+experiment=fedprox algorithm=fedavg").algorithm) == {"name": "fedavg"}
    quantity = config_of("+experiment=fedprox partition=quantity").partition
    assert (quantity.clients, quantity.alpha) == (50, 0.5)
    assert config_of("+experiment=fedprox_synthetic partition=iid").partition.clients == 100


def test_the_last_value_wins_wherever_the_choice_stands():
    config = config_of("algorithm.mu=3 seed=1 algorithm=fedavg local.lr=1 +experiment=fedprox algorithm=fedprox seed=2")
    assert (config.algorithm.mu, config.seed, config.local.lr, config.rounds) == (3, 2, 1, 100)
    assert (
        config_of("local.lr=1 local={lr:2,epochs:3} ++local.epochs=4").local
        == config_of("local.lr=2 local.epochs=4").local
    )


@pytest.mark.parametrize("text", ["2024_01", "007", "1e3", "true", "Größe (alt)/a,b=c", "[x]", "C:\\data"])
def test_paths_are_taken_as_typed(text):
    config = configure([f"run_dir={text}", "data=npz", f"data.path={text}", f"init_weights={text}"])["job"]
    assert config.run_dir == config.data.path == config.init_weights == text


def test_quotes_and_interpolations_work_as_in_hydra():
    assert configure(["run_dir='a b'"])["job"].run_dir == "a b"
    config = config_of("seed=4 run_dir=out/${seed} partition.seed=${seed}")
    assert (config.run_dir, config.partition.seed) == ("out/4", 4)


def test_nothing_is_added_unasked():
    config = config_of()
    assert (config.system.stragglers, config.local.momentum, config.data.normalize) == (0, 0, False)
    assert (config.algorithm.name, config.partition.name, config.partition.clients) == ("fedavg", "auto", None)
    data, _ = data_of()
    assert data.clients == 100


def test_a_custom_class_gets_only_its_arguments():
    model = config_of(f"+experiment=fedprox {custom('Plain')} +model.width=32 +model.a.b=[1] ~model.a").model
    assert model.arguments == {"width": 32}
    assert model.build((6,), 3).a.out_features == 32


def test_sweeps_use_hydras_syntax():
    jobs = configure(
        ["algorithm=glob([fedav*,fedprox*])", "seed=7,8", "seed=range(2)", "model.hidden=[4,4]", "run_dir=a,b"],
        sweep=True,
    )
    assert list(jobs) == [f"algorithm={name},seed={seed}" for name in ("fedavg", "fedprox") for seed in (0, 1)]
    assert {(config.run_dir, config.model.hidden) for config in jobs.values()} == {("a,b", (4, 4))}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("round=3", "round: unknown key. Did you mean rounds?"),
        ("+typo=1", "typo: unknown key. Choose from: accept_changes, aggregator, algorithm"),
        ("++local.typo=1", "local.typo: unknown key"),
        ("+a.b.c=1", "a.b.c: unknown key"),
        ("local.learning_rate=1", "local.learning_rate: unknown key"),
        ("local.momentun=0.9", "Did you mean local.momentum?"),
        ("locl.epochs=2", "Did you mean local.epochs?"),
        ("lr=0.1", "Did you mean local.lr or forget.lr or probe.lr or server.lr?"),
        ("algorithm=fedprx", "algorithm=fedprx: unknown algorithm. Did you mean fedprox?"),
        ("+experiment=fedporx", "Did you mean fedprox?"),
        (
            "algorithm.mu=1",
            "algorithm.mu: not a setting of algorithm=fedavg, but of algorithm=ditto or",
        ),
        ("+experiment=fedprox algorithm=fedavg +algorithm.mu=1", "not a setting of algorithm=fedavg"),
        ("algorithm.name=fedprox", "write algorithm=fedprox"),
        ("local=3", "local=3: is a section"),
        ("~rounds", "rounds: needs a value"),
        ("rounds", "expected KEY=VALUE"),
        ("rounds=[", "rounds=[: can't be read"),
        ("rounds=ten", "rounds=ten: must be a whole number"),
        ("rounds=1.5", "must be a whole number"),
        ("rounds=true", "must be a whole number"),
        ("rounds=-1", "rounds=-1: must be at least 0"),
        ("rounds=${nowhere}", "rounds: Interpolation key 'nowhere' not found"),
        ("seed=1,2", "add -m"),
        ("local.lr=nan", "must be a finite number"),
        ("local.shuffle=1", "must be true or false"),
        ("local.optimizer=adma", "Did you mean adam?"),
        ("local.nesterov=true", "unless local.momentum"),
        ("local.optimizer=adam local.momentum=0.9", "local.momentum=0.9: must be 0"),
        ("local.amsgrad=true", "false with local.optimizer=sgd"),
        ("local.batch_size=0", "at least 1"),
        ("local.batch_size=1 model=resnet20", "at least 2 for a model with BatchNorm"),
        ("schedule=cosine schedule.floor=0.1", "at most local.lr"),
        ("system.stragglers=50", "must be from 0 to 1"),
        ("eval.metrics=[disimilarity]", "Did you mean dissimilarity?"),
        ("engine=stack", "Did you mean stacked?"),
        ("nprocs=0", "nprocs=0: must be auto or at least 1"),
        ("device_list=0,2", "write device_list=[0,2]"),
        ("-m device_list=0,2", "must be a list in brackets"),
        ("device_list=[0,0]", "distinct"),
        ("device=cpu device_list=[0]", "has no ids"),
        ("device=npu", "sees no npu device"),
        ("hydra.run.dir=x", "run_dir says where"),
        ("clients_per_round=101", "clients_per_round=101: must be at most the 100 clients"),
        ("partition.clients=2000", "there are 1438"),
        ("partition=natural", "has no client ids"),
        ("data=npz", "data.path: needs a value"),
        ("data=npz data.path=none.npz", "data.path=none.npz: no such file"),
        ("data=mnist data.path=none", "data.path=none: no such folder"),
        ("init_weights=none", "init_weights=none: no such file"),
        ("data=synthetic model=lenet5", "needs images"),
        ("model=custom model._target_=nowhere.Net", "No module named 'nowhere'"),
        ("model=custom model._target_=builtins.dict", "not a torch.nn.Module"),
        ("model=custom model._target_=torch.nn.Flatten", "no trainable parameter"),
        (f"{custom('Plain')} +model.depth=1", "unexpected keyword argument 'depth'"),
        (f"{custom('Plain')} model.width=1", "write +model.width=1"),
        (custom("Plain"), "fails on a batch of shape (3, 1, 8, 8)"),
        (f"{custom('Plain')} +model.inputs=64", "returns shape (3, 3) for 3 samples of 10 classes"),
        (custom("Unfit +model.how=frozen"), "changes the frozen parameter mean; make it a buffer"),
        (custom("Unfit +model.how=double"), "is torch.float64, not torch.float32. Call .float()"),
        (custom("Unfit +model.how=sparse"), "graph is not a dense tensor"),
        (custom("WithExtraState +model.inputs=64 +model.classes=10"), "_extra_state is not a dense tensor"),
        ("precision=fp16 precision.loss_scale=-1", "must be dynamic (which older scripts write as -1) or above 0"),
        ("precision.loss_scale=8", "not a setting of precision=fp32"),
        ("precision=apex precision.opt_level=O3", "must be O0 or O1 or O2"),
        ("precision=apex", "For O1, the native setting is precision=fp16"),
        ("precision=apex precision.opt_level=O0", "the native setting is precision=fp32"),
        ("local.fused=true engine=stacked", "engine=stacked: local.fused=true asks for"),
        ("algorithm=centralized server.momentum=0.9", "takes no server step"),
        ("algorithm=centralized local.batch_size=1", "2 ranks can't share the batch"),
        ("algorithm=centralized local.batch_size=3 model=resnet20", "use at most 1"),
        (
            "algorithm=fedper algorithm.head=haed",
            "algorithm.head=haed: the model has no such layer. Did you mean head?",
        ),
        ("algorithm=fedper algorithm.head=body.2", "has no trainable parameter"),
        ("algorithm=fedpac model=linear", "leaves no trainable body"),
        ("algorithm=fedbn", "has no BatchNorm layer"),
        ("algorithm=local server.lr=2", "takes no server step"),
        ("algorithm=fedgkt model=linear", "algorithm.cut: name the layer"),
        ("algorithm=fedgkt algorithm.server_optimizer=adma", "Did you mean adam?"),
        ("algorithm=fedgkt algorithm.server_momentum=0.9", "algorithm.server_momentum=0.9: must be 0 with algorithm.s"),
        ("algorithm=fedgkt algorithm.server_target=nets.Plain", "algorithm.server_target: fails on a batch"),
        ("algorithm=fedgkt eval.finetune.epochs=1", "must be 0 for fedgkt"),
        ("algorithm=fedgkt schedule=cosine schedule.floor=0.01", "at most algorithm.server_lr=0.001"),
        ("algorithm=fedgkt model=resnet8 algorithm.server_batch_size=1", "at least 2 for a server with BatchNorm"),
        ("algorithm=local eval.metrics=[dissimilarity]", "has no global model"),
        ("algorithm=feddct model=lenet5", "can't be divided"),
        ("algorithm=feddct clients_per_round=3", "algorithm.split=4: must be at most the 3 clients"),
        ("algorithm=feddct algorithm.clusters=fixed clients_per_round=104", "at most the 100 clients"),
        ("algorithm=feddct system.stragglers=0.5 system.partial_work=drop", "clusters need every member"),
        ("algorithm=scaffold local.optimizer=adam", "must be sgd for scaffold"),
        ("algorithm=fedbuff algorithm.buffer=101", "at most the 100 clients that train"),
        ("algorithm=fedbuff system.client_dropout=1", "or its buffer never fills"),
        ("algorithm=local aggregator.weighting=uniform", "takes no server step"),
        ("aggregator=krum clients_per_round=10 aggregator.byzantine=4", "at most 3 for 10 updates"),
        ("aggregator=krum clients_per_round=2", "at least 3 updates"),
        ("aggregator=trimmed_mean clients_per_round=4", "large enough to trim one"),
        ("attack=sign_flip attack.scale=-10", "turns the sign itself"),
        ("attack=scale attack.fraction=0.001", "large enough for one of the 100 clients"),
        ("privacy=gaussian", "either privacy.noise_multiplier or privacy.epsilon"),
        ("privacy=gaussian privacy.epsilon=1 privacy.noise_multiplier=1", "and not both"),
        ("privacy=gaussian privacy.epsilon=1 model=resnet20", "buffers get no noise"),
        ("system.over_selection=0.3", "given with clients_per_round"),
        ("+experiment=ctpn algorithm=moon data.scenes=10", "so its input is not each sample's features"),
        ("system.availability=0", "above 0 and at most 1"),
        ("system.trace=none.csv", "none.csv"),
        ("eval.finetune.epoch=1", "Did you mean eval.finetune.epochs?"),
        ("eval.finetune.lr=0.1", "unless eval.finetune.epochs"),
        ("data.augment=[crop,flop]", "Did you mean flip?"),
        ("data=synthetic data.augment=flip", "need images"),
        ("partition.unseen=3", "or ids in brackets"),
        ("partition.unseen=0.001", "at least one of the 100 clients"),
        ("partition.unseen=[100]", "there is no client 100"),
        ("partition.unseen=0.5 clients_per_round=60", "at most the 50 clients that train"),
        ("partition.unseen=0.5 data.test_fraction=0", "have no test data"),
        ("partition=dominant partition.classes=11", "at most the data's 10 classes"),
        ("-m clients_per_round=5,500", "job clients_per_round=500: "),
        ("-m seed=1,1", "two jobs named seed=1"),
        ("resume=auto", "resume=auto: must be given with run_dir"),
        ("resume=true run_dir=none", "holds no run"),
        ("resume=yes", "must be true or false or auto"),
        ("checkpoint.keep=0", "at least 1"),
        ("algorithm=custom algorithm._target_=builtins.dict", "not an Algorithm"),
        ("--cfg job +typo=1", "typo: unknown key"),
    ],
)
def test_bad_config_is_refused_before_anything_starts(overrides, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(multiprocessing.process.BaseProcess, "start", lambda _: pytest.fail("a process was started"))
    assert main(["nprocs=2", *overrides.split()]) == 2
    output = capsys.readouterr()
    assert message in output.err
    assert (output.out, output.err.count("\n")) == ("", 1)
    assert list(tmp_path.iterdir()) == []


def test_cfg_prints_the_composed_config(capsys):
    assert main(["+experiment=fedprox", "--cfg", "job", "data=npz", "algorithm.mu=0.5"]) == 0
    printed = yaml.safe_load(capsys.readouterr().out)
    assert (printed["algorithm"], printed["data"]["path"]) == ({"name": "fedprox", "mu": 0.5}, "???")


def test_a_label_and_a_note_are_kept_as_typed_and_may_change_on_resume(run):
    first = run("rounds=1 label=1e3 note=${algorithm.name}")
    assert (first.summary["label"], first.summary["note"], first.config["label"]) == ("1e3", "fedavg", "1e3")
    again = run("resume=true label=Ours", folder=first.path)
    assert (again.summary["label"], again.summary["note"], "warning" in again.log) == ("Ours", "fedavg", False)
    assert configure(["repeat", str(first.path), "seed=1"])["job"].label == "Ours"
    assert configure(["repeat", str(first.path), "algorithm=fedprox"])["job"].label is None
    jobs = configure(["seed=0,1", "label=Ours, tuned", "note=a, b"], sweep=True)
    assert [(job.label, job.note) for job in jobs.values()] == [("Ours, tuned", "a, b")] * 2
