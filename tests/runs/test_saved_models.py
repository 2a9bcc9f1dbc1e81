"""A saved model carries its scaling, encoding and classes, and is never scored on what it was trained on."""

import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import simulator
from simulator.cli.main import main
from simulator.errors import ConfigError

STORED = Path(__file__).parents[1] / "fixtures/61ec109"
TABLE = "data=csv data.label=outcome data.client=site model=linear local.lr=0.5 eval.every=0 device=cpu"


def patients(rows, seed=0, age=60):
    """Those over 60 who smoke, and all over 70, are ill."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"site": rng.choice(["north", "south"], rows), "age": rng.normal(age, 10, rows).round(4)})
    frame = frame.assign(smokes=rng.choice(["yes", "no"], rows), **{n: rng.normal(size=rows).round(4) for n in "uvw"})
    return frame.assign(outcome=np.where(frame.age + 10 * (frame.smokes == "yes") > 70, "ill", "well"))


def saved(frame, path):
    frame.to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("patients")
    result = simulator.run(f"{TABLE} data.path={saved(patients(400), folder / 't.csv')} rounds=20 run_dir={folder}/run")
    (folder / "t.csv").unlink()  # Nothing below may need it.
    return result


def by_hand(result, frame):
    """The chance of each class, from the run's own files."""
    scaling = json.loads((result.run_dir / "scaling.json").read_text())
    x = np.c_[frame.age, frame.smokes == "no", frame.smokes == "yes", frame[list("uvw")]]
    with torch.no_grad():
        return result.model(torch.tensor((x - scaling["shift"]) / scaling["divisor"]).float()).softmax(1).numpy()


def accuracy_by_hand(result, frame):
    return (np.array(["ill", "well"])[by_hand(result, frame).argmax(1)] == frame.outcome).mean()


def scores(capsys, *words):
    capsys.readouterr()
    assert main(["eval", *map(str, words), "nprocs=1"]) == 0
    return json.loads(capsys.readouterr().out)


def test_raw_rows_in_any_form_get_the_labels_own_names(trained):
    frame = patients(50, seed=1)
    np.testing.assert_allclose(trained.predict(frame, probabilities=True), by_hand(trained, frame), atol=1e-5)
    expected = trained.predict(frame).tolist()
    assert np.mean(expected == frame.outcome) > 0.9
    assert trained.predict(frame.iloc[3]).tolist() == expected[3:4]
    bare = frame.drop(columns=["site", "outcome"])
    for rows in (bare.to_dict("records"), bare.values.tolist(), bare.iloc[:, ::-1], bare.replace("yes", "YES")):
        assert trained.predict(rows).tolist() == expected
    assert trained.predict(bare.iloc[0].to_dict()).tolist() == expected[:1]
    with pytest.raises(ConfigError, match="has no column age, which the model takes"):
        trained.predict(bare.drop(columns="age"))


def test_the_command_writes_a_row_for_each_row_and_overwrites_nothing(trained, tmp_path, capsys):
    frame = patients(7, seed=1).drop(columns="outcome")
    words = ["predict", str(trained.run_dir), str(saved(frame, tmp_path / "new.csv"))]
    assert main(words) == 0
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert [row["prediction"] for row in rows] == trained.predict(frame).tolist()
    assert [float(row["probability of ill"]) for row in rows] == pytest.approx(by_hand(trained, frame)[:, 0], abs=1e-5)
    assert [main([*words, "--out", str(tmp_path / "out.csv")]) for _ in range(2)] == [0, 2]


def test_a_copy_of_the_weights_alone_brings_its_scaling_encoding_and_classes(trained, run, tmp_path):
    older = patients(200, seed=2, age=85).query("smokes == 'yes' and outcome == 'ill'").assign(part="test")
    older.iloc[:20, -1] = "train"
    weights = shutil.copy(trained.run_dir / "model.safetensors", tmp_path)
    result = run(TABLE, f"data.path={saved(older, tmp_path / 'o.csv')} data.split=part rounds=0 init_weights={weights}")
    assert result.summary["test/accuracy"] == pytest.approx(accuracy_by_hand(trained, older[20:]))
    assert (result.summary["labels"], result.summary["test/accuracy"] > 0.95) == (["ill", "well"], True)


def test_a_run_from_such_weights_scores_no_row_of_theirs_and_resumes_without_them(trained, run, tmp_path):
    first = shutil.copytree(trained.run_dir, tmp_path / "first")
    overrides = f"{TABLE} data.path={saved(patients(400), tmp_path / 't.csv')} init_weights={first}/model.safetensors"
    straight, halted = (run(overrides, f"data.seed=1 rounds={rounds}") for rounds in (2, 1))
    assert 5 < sum(pd.read_csv(straight.path / "clients.csv")["test/samples"]) < 30  # A fifth of a fifth.
    shutil.rmtree(first)
    assert run("resume=true rounds=2", folder=halted.path).model_bytes == straight.model_bytes


def test_all_of_a_new_file_is_scored_and_of_a_longer_one_what_was_not_trained_on(trained, tmp_path, capsys):
    new = patients(30, seed=3)
    found = scores(capsys, trained.run_dir, f"data.path={saved(new, tmp_path / 'new.csv')}")
    loss = -np.log(by_hand(trained, new)[np.arange(30), 1 * (new.outcome == "well")]).mean()
    assert found["test/loss"] == pytest.approx(loss, rel=1e-4)
    longer = saved(pd.concat([new, patients(400)]).sample(frac=1, random_state=0), tmp_path / "longer.csv")
    expected = (80 * trained.summary["test/loss"] + 30 * loss) / 110
    assert scores(capsys, trained.run_dir, f"data.path={longer}")["test/loss"] == pytest.approx(expected, rel=1e-4)


def test_rows_that_repeat_by_chance_are_told_from_trained_ones_by_their_count(run, npz, capsys):
    rng = np.random.default_rng(0)
    x, y = rng.integers(2, size=(130, 2)).astype("f"), rng.integers(2, size=130)
    result = run(npz(x=x[:100], y=y[:100], x_test=x[100:], y_test=y[100:]), "partition.clients=2 rounds=1")
    for rows in (slice(None), slice(100, None)):
        found = scores(capsys, result.path, npz(x=x[rows], y=y[rows]).split()[1])
        assert found["test/loss"] == pytest.approx(result.summary["test/loss"], rel=1e-5)


@pytest.mark.parametrize("attack", ["", "attack=label_flip attack.fraction=0.5 attack.outsiders=true"])
def test_personal_models_predict_by_client_and_score_only_their_own_clients(tmp_path, capsys, attack):
    frame = patients(200).assign(outcome=lambda own: own.site)
    file = saved(frame, tmp_path / "t.csv")
    result = simulator.run(f"{TABLE} data.path={file} algorithm=local rounds=5 {attack} run_dir={tmp_path}/run")
    assert [set(result.predict(frame, client=site)) for site in ("north", "south")] == [{"north"}, {"south"}]
    with pytest.raises(ConfigError, match="has a model for each client, and none for all"):
        result.predict(frame)
    more = patients(10, seed=1).assign(outcome=lambda own: own.site)
    assert main(["eval", str(result.run_dir), f"data.path={saved(more, tmp_path / 'more.csv')}"]) == 2
    saved(pd.concat([frame, more]), file)
    assert scores(capsys, result.run_dir)["personal/accuracy"] == 1
    saved(pd.concat([frame, more]).query("site == 'south'"), file)
    assert main(["eval", str(result.run_dir)]) == 2
    assert "takes the same clients" in capsys.readouterr().err


def test_a_quantity_is_predicted_in_its_own_units(tmp_path):
    x = np.random.default_rng(0).normal(100, 20, (200, 2))
    overrides = f"model=linear data.normalize=true partition.clients=2 rounds=30 local.lr=0.2 run_dir={tmp_path}/run"
    result = simulator.run(overrides, data=(x, x @ [2, -3] + 500))
    assert result.predict([[100, 100], [120, 80]]) == pytest.approx([400, 500], abs=0.5)
    with pytest.raises(ConfigError, match=r"takes \(N, 2\)"):
        result.predict(np.zeros((4, 3)))


def test_pictures_of_any_size_are_predicted(tmp_path, capsys):
    for name, colour in (("red", (200, 0, 0)), ("blue", (0, 0, 200))):
        (tmp_path / "pictures" / name).mkdir(parents=True)
        for number in range(6):
            Image.new("RGB", (6, 6), tuple(c + number for c in colour)).save(tmp_path / f"pictures/{name}/{number}.png")
    overrides = f"data=image_folder data.path={tmp_path}/pictures model=linear partition.clients=2 rounds=5"
    result = simulator.run(f"{overrides} run_dir={tmp_path}/run")
    assert result.predict([Image.new("RGB", (40, 30), name) for name in ("blue", "red")]).tolist() == ["blue", "red"]
    capsys.readouterr()
    assert main(["predict", str(result.run_dir), str(tmp_path / "pictures")]) == 0
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert [row["prediction"] for row in rows] == [Path(row["file"]).parent.name for row in rows] != []


def test_a_texts_next_character_is_predicted(tmp_path):
    (tmp_path / "texts").mkdir()
    for name in "ab":
        (tmp_path / f"texts/{name}.txt").write_text("abc" * 40)
    overrides = f"data=text data.path={tmp_path}/texts data.length=6 model=char_lstm model.width=8 model.layers=1"
    result = simulator.run(f"{overrides} rounds=20 local.optimizer=adam local.batch_size=4 run_dir={tmp_path}/run")
    assert result.predict(["ab", "abca", "abcabcabc"]).tolist() == ["c", "b", "a"]


def test_a_released_run_predicts_and_scores_other_data(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    own = scores(capsys, "table")
    pd.read_csv("table.csv", dtype=str)[::-1].to_csv("reversed.csv", index=False)
    assert scores(capsys, "table", "data.path=reversed.csv")["test/loss"] == pytest.approx(own["test/loss"], rel=1e-5)
    assert main(["predict", "sweep/algorithm.mu=0,seed=0", "rows.npz"]) == 0
    assert capsys.readouterr().out.count("\n") == 1 + len(np.load("rows.npz")["x"])
