"""Scene pictures: reading ICDAR's layouts, training a detector on them, and `fedstack detect`."""

import http.server
import shutil
import threading

import numpy as np
import pytest
import safetensors.torch
import torch
from commands import LAUNCH, Command
from conftest import Run, config_of, contents
from hypothesis import given, strategies as st
from PIL import Image

from simulator.cli.main import main
from simulator.data.sources import scenes
from simulator.data.sources.icdar import read_boxes
from simulator.errors import ConfigError
from simulator.job.prepare import prepare
from simulator.randomness import hashed
from simulator.tasks.text import deteval

TINY = (
    "model=ctpn model.max_pool=true model.width=4 model.hidden=4 local.batch_size=4 local.lr=0.01 partition.clients=3"
)
RENDERED = f"data=rendered_text data.scenes=24 data.height=64 data.width=96 data.augment=[scale,flip,jitter] {TINY}"
LAYOUTS = {
    "2013": [
        ("Challenge2_Training_Task12_Images", "Challenge2_Training_Task1_GT", "{}", '{} {} {} {} "a, b"'),
        ("Challenge2_Test_Task12_Images", "Challenge2_Test_Task1_GT", "img_{}", '{}, {}, {}, {}, "1,2"'),
    ],
    "2015": [
        (
            "ch4_training_images",
            "ch4_training_localization_transcription_gt",
            "img_{}",
            "{0},{1},{2},{1},{2},{3},{0},{3},42",
        ),
        ("ch4_test_images", "Challenge4_Test_Task1_GT", "img_{}", "{2},{3},{0},{3},{0},{1},{2},{1},a,b"),
    ],
}
SIZES = [(200, 100), (90, 160), (400, 100), (64, 64)]


def icdar(root, year="2013"):
    """Each picture has a white box over the second quarter of its width and of its height."""
    for shade, (pictures, truths, name, line) in zip(("grey", "dimgrey"), LAYOUTS[year], strict=True):
        (root / pictures).mkdir(parents=True), (root / truths).mkdir()
        (root / pictures / ".DS_Store").write_bytes(b"\0")
        for number, (width, height) in enumerate(SIZES, 1):
            left, top, right, bottom = box = width // 4, height // 4, width // 2, height // 2
            picture = Image.new("RGBL"[number == 4 and 3 : 3 + (number == 4)], (width, height), shade)
            picture.paste("white", box)
            picture.save(root / pictures / f"{name.format(number)}.{'JPG' if number == 1 else 'png'}")
            text = "\ufeff" * (year == "2015") + line.format(left, top, right - 1, bottom - 1) + "\r\n"
            (root / truths / f"gt_{name.format(number)}.txt").write_bytes(text.encode())
    return f"data=icdar data.path={root} data.short_side=64 data.long_side=120"


def white_box(pixels):
    rows, columns = np.nonzero(np.asarray(pixels[0]) > 0.75 * float(pixels.max()))
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@pytest.mark.parametrize("year", LAYOUTS)
def test_both_years_layouts_are_read_with_their_boxes_on_their_pixels(tmp_path, year):
    splits = config_of(icdar(tmp_path, year)).data.read().splits
    assert list(splits) == ["test", "train"]
    for samples in splits.values():
        assert samples.x.shape == (4, 3, 128, 128)
        assert samples.target[:, 0, :2].tolist() == [[120, 60], [64, 114], [120, 30], [64, 64]]
        for pixels, y, (width, height) in zip(np.asarray(samples.x), samples.target, SIZES, strict=True):
            assert white_box(pixels) == pytest.approx(y[1, :4], abs=1)
            own = scenes.in_own_pixels(y[1:, :4], y[0, :2], y[0, 2:4])
            assert own.tolist() == [[width // 4, height // 4, width // 2 - 1, height // 2 - 1]]


def test_pictures_are_decoded_only_when_a_batch_needs_them(tmp_path):
    overrides, file = icdar(tmp_path), tmp_path / LAYOUTS["2013"][0][0] / "3.png"
    file.write_bytes(file.read_bytes()[:100])
    x = config_of(overrides).data.read().splits["train"].x
    assert np.asarray(x[:2]).any()
    with pytest.raises(ConfigError, match=r"3\.png: not a whole picture"):
        np.asarray(x)


@given(
    st.lists(st.tuples(*[st.integers(0, 40)] * 4, st.text('ab,"# 1é', max_size=5) | st.just("###")), max_size=4),
    st.sampled_from([" ", ", ", ",", "\t"]),
    st.sampled_from(["\n", "\r\n", "\r", "\r\n\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"]),
)
def test_ground_truth_reads_the_same_however_it_is_saved(tmp_path_factory, words, separator, end, encoding):
    file = tmp_path_factory.getbasetemp() / "gt_1.txt"
    rows = [separator.join([*map(str, (x, y, x + w, y + h)), f'"{text}"']) for x, y, w, h, text in words]
    file.write_bytes(end.join(rows).encode(encoding))
    expected = [[x, y, x + w + 1, y + h + 1, -1 if text == "###" else 1] for x, y, w, h, text in words]
    assert read_boxes(file, 50, 50).tolist() == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('1 2 3 "a"', "has 3 numbers before its text, not 4"),
        ("1,2,3,4,5,6,7,8,a", "has 8 numbers before its text, not 4"),
        ('1 2 3x 4 "a"', "has 2 numbers"),
        ('1 2 3 4 "cut sh', "must have one text"),
        ('9 2 3 4 "a"', "must give left, top, right and bottom"),
        ('200 2 300 4 "a"', "lies outside its picture of 200x100"),
    ],
)
def test_a_bad_line_is_named_with_its_file(tmp_path, line, message):
    overrides = icdar(tmp_path)
    (tmp_path / LAYOUTS["2013"][0][1] / "gt_1.txt").write_text(f'1 2 3 4 "fine"\n\n{line}\n')
    with pytest.raises(ConfigError, match=rf"Task1_GT/gt_1\.txt, line 3: {message}"):
        config_of(overrides).data.read()


@pytest.mark.parametrize(
    ("lost", "message"),
    [("gt_img_2.txt", "there is no gt_img_2.txt in the test split"), ("2.png", "no picture 2 in the train")],
)
def test_a_picture_and_its_ground_truth_need_each_other(tmp_path, lost, message):
    overrides = icdar(tmp_path)
    next(tmp_path.rglob(lost)).unlink()
    with pytest.raises(ConfigError, match=message):
        config_of(overrides).data.read()


def test_boxes_follow_their_pixels_through_scaling_and_flipping(tmp_path):
    samples = config_of(icdar(tmp_path)).data.read().splits["train"][np.arange(40) % 4]
    augmentation = scenes.SceneAugmentation(("scale", "flip"))
    draws = augmentation.draw(hashed(np.zeros(1, np.uint64), np.arange(40)), 128, 128)
    images, targets = augmentation.apply(*map(torch.from_numpy, (np.asarray(samples.x, "f4"), samples.target, draws)))
    for pixels, y in zip(images, targets, strict=True):
        assert white_box(pixels) == pytest.approx(y[1, :4].tolist(), abs=1.3)
        assert [int(pixels[0].any(axis).sum()) for axis in (0, 1)] == y[0, :2].tolist()
    assert 10 < (targets[:, 1, 2] > targets[:, 0, 0] * 0.6).sum() < 30
    assert targets[3::4, 0, 0].min() < 60 < 80 < targets[3::4, 0, 0].max()


def test_rendered_scenes_depend_on_the_data_seed_alone():
    one, same, other = (
        config_of(f"{RENDERED} {more}").data.read().splits["train"] for more in ("", "seed=1", "data.seed=1")
    )
    assert np.array_equal(one.x, same.x)
    assert not np.array_equal(one.x, other.x)
    words = one.target[:, 1:][one.target[:, 1:, 4] == 1]
    assert len(words) > 12
    assert (words[:, :2] >= 0).all()
    assert (words[:, 2:4] <= [96, 64]).all()


@pytest.mark.parametrize("algorithm", ["fedbn partition=dirichlet", "fedper eval.finetune.epochs=1"])
def test_averaging_algorithms_train_it_with_the_same_bits_on_any_ranks_and_after_a_resume(run, algorithm):
    common = RENDERED, f"algorithm={algorithm} schedule.rounds=2"
    whole, part = run(*common, "rounds=2"), run(*common, "rounds=1", nprocs=2)
    assert run("resume=true rounds=2", nprocs=3, folder=part.path).outcome == whole.outcome
    assert {"test/f1", "test/precision", "test/recall", "personal/f1_worst10"} <= whole.summary.keys()


@pytest.mark.parametrize("preset", ["ctpn", "ctpn_ddp", "ctpn_icdar2013"])
def test_the_presets_run_shortened(run, tmp_path, preset):
    smaller = (
        f"{icdar(tmp_path / 'data')} model.pretrained=null model.width=4" if "icdar" in preset else "data.scenes=20"
    )
    assert "test/f1" in run(f"+experiment={preset} rounds=1 partition.clients=2", smaller).summary


def test_stacked_equals_serial(run):
    stacked, serial = (run(RENDERED, "rounds=1", f"engine={engine}") for engine in ("stacked pack_size=3", "serial"))
    torch.testing.assert_close(stacked.weights, serial.weights, atol=1e-4, rtol=0)


def test_ddp_takes_one_picture_a_rank_and_as_many_steps_as_batches(run, tmp_path):
    common = icdar(tmp_path / "data"), TINY, "algorithm=centralized local.batch_size=3 local.optimizer=adamw"
    result = run(*common, "rounds=2 profile=true", nprocs=3)
    assert result.weights["backbone.bn1.num_batches_tracked"] == 4
    assert result.model_bytes == run(*common, "rounds=2", nprocs=3).model_bytes
    config_of(TINY).model.build((3, 64, 64), 1).load_state_dict(result.weights)
    scored = run(*common, f"rounds=0 init_weights={result.path}/model.safetensors")
    assert (scored.model_bytes, scored.summary["test/loss"]) == (result.model_bytes, result.summary["test/loss"])
    with pytest.raises(ConfigError, match="3 ranks can't share the batch"):
        run(*common, "local.batch_size=2", nprocs=3)
    next((tmp_path / "data").rglob("gt_1.txt")).write_text('1 1 9 9 "other"')
    with pytest.raises(ConfigError, match="the data has changed"):
        run("resume=true rounds=3", nprocs=3, folder=result.path)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_trains_alike(run, precision):
    common = RENDERED, "algorithm=centralized data.scenes=10 rounds=1"
    full, mixed = (run(*common, f"precision={each}", nprocs=2).summary["train/loss"] for each in ("fp32", precision))
    assert mixed == pytest.approx(full, rel=0.02)
    assert mixed != full


@pytest.fixture(scope="module")
def imagenet(tmp_path_factory):
    """Weights with the names and shapes of a published ResNet-18."""
    folder = tmp_path_factory.mktemp("weights")
    weights = config_of("model=ctpn").model.build((3, 64, 64), 1).backbone.state_dict()
    weights |= {"fc.weight": torch.zeros(1000, 512)}
    assert {"conv1.weight", "layer2.0.downsample.1.running_var", "layer4.1.bn2.bias"} <= weights.keys()
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    torch.save({name: tensor for name, tensor in weights.items() if "batches" not in name}, folder / "resnet18.pth")
    return folder, weights


PRETRAINED = f"{RENDERED} model.width=64 engine=serial data.scenes=10"


@pytest.mark.parametrize("file", ["model.safetensors", "resnet18.pth"])
def test_the_backbone_starts_from_a_file(imagenet, file):
    overrides = f"{PRETRAINED} model.pretrained={imagenet[0] / file}"
    for name, tensor in prepare(config_of(overrides)).module().backbone.state_dict().items():
        assert torch.equal(tensor, imagenet[1][name])
    with pytest.raises(ConfigError, match=r"doesn't fit the model\. missing: layer1\.2"):
        prepare(config_of(f"{overrides} model.backbone=resnet34"))


@pytest.mark.slow
def test_the_backbone_starts_from_a_hub_name(imagenet, tmp_path):
    content = (imagenet[0] / "model.safetensors").read_bytes()

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200 if self.path == "/some/net.v1/resolve/main/model.safetensors" else 404)
            for header in (("ETag", '"1"'), ("X-Repo-Commit", "a" * 40), ("Content-Length", len(content))):
                self.send_header(*header)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(content)

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "hub")}
        variables |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1"}
        with Command(
            LAUNCH, f"{PRETRAINED} model.pretrained=some/net.v1 rounds=0 run_dir=r", tmp_path, variables
        ) as command:
            assert command.finish() == 0, command.err
        hub.shutdown()
    assert torch.equal(Run(tmp_path / "r").weights["backbone.conv1.weight"], imagenet[1]["conv1.weight"])


@pytest.mark.slow
def test_a_detector_learns_a_few_scenes_and_detect_writes_what_was_scored(run, tmp_path, capsys):
    reader, data, truths = config_of(RENDERED).data, tmp_path / "data", {}
    (data / "train").mkdir(parents=True)
    for number in range(8):
        picture, boxes = reader.scene(number)
        picture.resize((192, 128)).save(data / f"train/img_{number}.bmp")
        truths[number] = (2 * boxes[:, :4] - [0, 0, 1, 1]).astype(int)
        lines = ['{}, {}, {}, {}, "a"\n'.format(*box) for box in truths[number]]
        (data / f"train/gt_img_{number}.txt").write_text("".join(lines))
    shutil.copytree(data / "train", data / "test")
    for path in (data / "test").glob("*.bmp"):  # Exact copies would not be scored.
        with Image.open(path) as picture:
            picture.point(lambda level: level ^ 1).save(path)
    sizes = "data.short_side=64 data.long_side=96 model.width=8 local.steps=130 rounds=1 partition.clients=1"
    result = run(f"+experiment=ctpn data=icdar data.path={data} data.augment=none schedule.warmup=0", sizes)
    assert result.summary["test/f1"] > 0.7

    shutil.move(data / "test", tmp_path / "pictures"), shutil.rmtree(data)
    assert main(["detect", str(result.path), str(tmp_path / "pictures")]) == 0
    found = [(result.path / f"detections/res_img_{number}.txt").read_text().split() for number in range(8)]
    tallies = [
        deteval.tally(truths[k], [], [list(map(int, line.split(","))) for line in own]) for k, own in enumerate(found)
    ]
    totals = dict(zip(deteval.Tally._fields, np.sum(tallies, 0), strict=True))
    assert deteval.rates(totals)["f1"] == pytest.approx(result.summary["test/f1"])
    number = next(k for k, own in enumerate(found) if own)
    with Image.open(result.path / f"detections/res_img_{number}.png") as drawn:
        assert drawn.getpixel(tuple(map(int, found[number][-1].split(",")[:2]))) == (0, 255, 0)

    before, one = contents(result.path), str(tmp_path / "pictures/img_1.bmp")
    for words, message in [
        ([one, "--out", str(result.path / "detections")], "res_img_1.txt: exists, and is never overwritten"),
        ([one, str(tmp_path / "pictures/gt_img_1.txt")], "gt_img_1.txt: not a whole picture"),
        ([one, "absent.png"], "absent.png: no such file"),
    ]:
        assert main(["detect", str(result.path), *words]) == 2
        assert message in capsys.readouterr().err
    assert contents(result.path) == before


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            f"{RENDERED} algorithm=fedpac",
            "algorithm=fedpac: can't train on data=rendered_text, which is for text_detection",
        ),
        ("task=text_detection", "task=text_detection: can't train on data=digits"),
        ("model=ctpn", "finds text in colour pictures"),
        ("data=rendered_text data.scenes=10 partition.clients=2 model=resnet8", "try model=ctpn"),
        (f"{RENDERED} data.augment=crop", "data.augment=crop: must be among scale, flip"),
        (f"{RENDERED} data.normalize=true", "must be false for text detection"),
        (f"{RENDERED} model.pretrained=a.pth", "model.width=4: must be 64 with model.pretrained"),
        (f"{PRETRAINED} model.pretrained=weights/a.pth", "weights/a.pth: no such file"),
    ],
)
def test_what_makes_no_sense_is_refused(overrides, message):
    with pytest.raises(ConfigError) as caught:
        prepare(config_of(overrides))
    assert message in str(caught.value)
