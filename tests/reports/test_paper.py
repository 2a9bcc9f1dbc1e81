"""The files for a paper: that they fit its column, keep users' text as text, and hold the numbers that are drawn."""

import csv
import re
import shutil
import subprocess

import pytest
from matplotlib.figure import Figure
from saved_runs import save

from simulator.cli.main import main
from simulator.reports import figures
from simulator.reports.latex import fitted_tabular, for_latex
from simulator.reports.tables import Cell, PaperTable

AWKWARD = [r"Ours_v2 (50% & more) #1 $x^2$ {a}~\input{x}", '[a] *b* <i>|"q"` --x', "Größe μ=0.1 联邦 ą", "=1+1"]
AWKWARD += ["_a name that goes on and on and on and never seems to come to an end at all", "W" * 60]


def table_of(rows, columns, interval=""):
    cells = [[Cell("-10.25 ± 3.50", k == 0, k == 1, interval) for _ in columns] for k in range(len(rows))]
    return PaperTable("Method", rows, columns, cells, " ".join(rows[:2]), "† Fewer than 3 finished runs.", [])


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_tables_compile_in_a_column_with_no_overfull_box(tmp_path):
    methods = ["FedAvg", "SCAFFOLD", "Ours"]
    wide = [("Accuracy", data, f"Dir({alpha})") for data in ("CIFAR-10", "Fashion-MNIST") for alpha in range(5)]
    usual = [table_of(methods, [("Accuracy",)]), table_of(methods, wide), table_of(methods, wide, "[-11.25, -9.25]")]
    usual += [table_of(AWKWARD, [("Accuracy", text) for text in AWKWARD[:2]])]
    extreme = [table_of(AWKWARD, [(text, text) for text in AWKWARD]), table_of(methods * 20, wide)]
    body = ""
    for number, table in enumerate([*usual, *extreme]):
        (tmp_path / f"{number}.tex").write_text(text := fitted_tabular(table, 229), "utf-8")
        caption = text.splitlines()[1].removeprefix("% ")
        body += rf"\begin{{table}}\centering{caption}\input{{{number}}}\end{{table}}\clearpage" + "\n"
    # Each scaling is logged, with the size that the table had.
    spy = r"\let\scaled\resizebox\def\resizebox{\typeout{scaled \thetable: \the\wd0}\scaled}"
    start = rf"\documentclass[twocolumn]{{article}}\usepackage{{booktabs,graphicx}}{spy}\begin{{document}}"
    (tmp_path / "paper.tex").write_text(rf"{start}{body}\end{{document}}", "utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "-draftmode", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout
    assert not re.findall("Overfull.*|Float too large.*|Missing character.*", done.stdout)
    scaled = {int(number): float(width) for number, width in re.findall(r"scaled (\d): ([\d.]+)pt", done.stdout)}
    assert 1 not in scaled and 6 in scaled
    assert all(229 / scaled.get(number + 1, 229) > 0.75 for number in range(len(usual)))


def test_latex_gets_text_and_never_a_command():
    assert for_latex(r"\input{x} 5% a_b α--") == r"\textbackslash{}input\{x\} 5\% a\_b $\alpha$-{}-"  # noqa: RUF001


@pytest.fixture
def drawn(monkeypatch):
    """The paper's figures, as they were saved."""
    found, saved = [], Figure.savefig
    monkeypatch.setattr(
        Figure, "savefig", lambda self, *a, **k: [saved(self, *a, **k), found.append((self, k["format"]))]
    )
    return lambda: [figure for figure, kind in found if figure.legends and kind == "pdf"]


def looks(axes):
    return [(line.get_color(), line.get_marker(), line._unscaled_dash_pattern[1]) for line in axes.lines]


def test_a_figure_has_a_panel_a_column_one_legend_and_a_style_a_method(tmp_path, drawn):
    for split in ("", "partition=dirichlet"):
        save(tmp_path / "runs", f"algorithm=scaffold {split}", [[0.2, 0.5], [0.4, 0.9]])
        save(tmp_path / "runs", f"algorithm=fedprox {split}", [[0.1, 0.2]], {"label": "=Ours|$x$"})
    save(tmp_path / "runs", "", [[0.1, 0.3]])
    for out, options in {"all": [], "one": ["--where", "method=scaffold", "--width", "400"]}.items():
        assert main(["report", str(tmp_path / "runs"), "--out", str(tmp_path / out), *options]) == 0
    whole, filtered = drawn()
    assert [axes.get_title() for axes in whole.axes] == ["IID", "Dir(0.5)"]
    assert [[text.get_text() for text in each.texts] for each in whole.legends] == [
        ["FedAvg", r"=Ours|\$x\$", "SCAFFOLD"]
    ]
    first, second = map(looks, whole.axes)
    assert (first[1:], first[2:]) == (second, looks(filtered.axes[0]))
    assert all(len(set(map(str, each))) == 3 for each in zip(*first, strict=True))
    assert [72.27 * each.get_figwidth() for each in (whole, filtered)] == pytest.approx([229, 400])

    header, *rows = csv.reader((tmp_path / "all/paper/test_accuracy_by_rounds.csv").read_text().splitlines())
    assert header == ["panel", "line", "round", "mean", "std"]
    assert [float(row[3]) for row in rows] == [y for axes in whole.axes for k in axes.lines for y in k.get_ydata()]
    assert rows[-1][:3] == ["Dir(0.5)", "SCAFFOLD", "2"]
    assert list(map(float, rows[-1][3:])) == pytest.approx([70, 40 / 2**0.5])
    assert rows[2][1] == "'=Ours|$x$"
    assert r"| =Ours\|\$x\$ | 20.0† |" in (tmp_path / "all/paper/table.md").read_text("utf-8")
    assert (tmp_path / "all/paper/table.csv").read_text().splitlines()[2].startswith("'=Ours|$x$,20.0,,1,")


@pytest.mark.filterwarnings("ignore:Glyph")
def test_long_labels_stay_inside_the_figure(tmp_path, drawn):
    for label in AWKWARD:
        save(tmp_path / "runs", "", [[0.1, 0.2]], {"label": label})
    assert main(["report", str(tmp_path / "runs"), "--out", str(tmp_path / "out")]) == 0
    (figure,) = drawn()
    assert 0 <= figure.get_tightbbox().x0 < figure.get_tightbbox().x1 <= figure.get_figwidth()


def test_too_many_lines_for_a_figure_leave_its_numbers_and_a_warning(tmp_path, capsys):
    for rate in range(1, figures.MOST_LINES + 2):
        save(tmp_path / "runs", "", [0.5], {"local.lr": rate / 100})
    assert main(["report", str(tmp_path / "runs"), "--out", str(tmp_path / "out")]) == 0
    assert "only their CSV files" in capsys.readouterr().err
    assert [file.suffix for file in (tmp_path / "out/paper").glob("test_accuracy*")] == [".csv"]
