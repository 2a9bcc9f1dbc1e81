"""Tables in LaTeX, for the booktabs package."""

import itertools
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence

from simulator.errors import printable
from simulator.reports.tables import Cell, PaperTable
from simulator.reports.text import wrapped

SIGNS = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
SIGNS |= {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", "`": r"\textasciigrave{}"}
SIGNS |= {'"': "{''}"}  # Under babel it is a command.
SIGNS |= {mark: "\\" + mark for mark in "&%$#_{}"}
# What pdflatex can set in any font encoding.
_MATHS = {"±": "pm", "×": "times", "·": "cdot", "≤": "leq", "≥": "geq", "≈": "approx", "≠": "neq", "∞": "infty"}  # noqa: RUF001
_MATHS |= {"→": "rightarrow", "←": "leftarrow", "↑": "uparrow", "↓": "downarrow", "†": "dagger", "ℓ": "ell", "µ": "mu"}  # noqa: RUF001
_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau"
_GREEK += " upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
_MATHS |= dict(zip("αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ", _GREEK.split(), strict=True))
SIGNS |= {sign: f"$\\{name}$" for sign, name in _MATHS.items()} | {"²": "$^2$", "³": "$^3$", "\u2212": "$-$"}
SIGNS |= {letter: letter for letter in "ßæÆœŒøØłŁ\u0131\u2013—\u2018\u2019“”…°§\xa0"}
ACCENTS = "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327"

# In points, at \small in a 10-point article.
GAP = 8
SMALLEST = 0.8
"""A table that would have to shrink further, to about 7 points, is broken into blocks of columns instead."""


def for_latex(text: str) -> str:
    """Text that stays text. Other scripts need XeLaTeX or LuaLaTeX, and pdflatex prints their code points."""

    def written(letter: str) -> str:
        if _is_known(letter):
            return SIGNS.get(letter, letter)
        return rf"\ifdefined\Umathchar {letter}\else{{[U+{ord(letter):04X}]}}\fi{{}}"

    letters = unicodedata.normalize("NFC", printable(re.sub(r"[\n\r\t]", " ", text)))
    return re.sub("-(?=-)", "-{}", "".join(map(written, letters)))


def _is_known(letter: str) -> bool:
    """To pdflatex, which lacks some pairs of a letter and an accent."""
    base, *marks = list(unicodedata.normalize("NFD", letter))
    return letter in SIGNS or (letter < "\u0180" and base.isascii() and all(mark in ACCENTS for mark in marks))


def plain_tabular(rows: Sequence[Sequence[str]], labels: int) -> str:
    """As wide as it comes. The first row is the header. The first `labels` columns are flush left."""
    header, *body = (_row(map(for_latex, row)) for row in rows)
    lines = _tabular("l" * labels + "r" * (len(rows[0]) - labels), [header, r"\midrule", *body])
    return "\n".join([r"% Needs \usepackage{booktabs}. The table that fits a column is paper/table.tex.", *lines, ""])


def fitted_tabular(table: PaperTable, width: float) -> str:
    """Laid out for a column of `width` points, by an estimate. LaTeX then scales it down if it is still too large."""
    cell = max(
        _width(text) * (1.15 if c.is_bold else 1) for own in table.cells for c in own for text in (c.text, c.interval)
    )
    # A heading may be a little wider than the numbers before it is broken into lines.
    room = max(cell, min(max(_width(column[-1]) for column in table.columns), 65))
    spare = max(0.42 * width, width - len(table.columns) * (room + GAP))
    headings = [_wrapped(text, spare) for text in (table.corner, *table.rows)]
    label = max(_width(line) for lines in headings for line in lines)
    blocks = _blocks(table.columns, max(1, int((width / SMALLEST - label) / (room + GAP))))
    size = max(map(len, blocks))
    room = max(room, (width - label) / size - GAP)
    numbers = list(zip(*(_numbers(column) for column in zip(*table.cells, strict=True)), strict=True))
    lines: list[str] = []
    for block in blocks:
        lines += [r"\midrule"] if lines else []
        lines += [
            *_header([table.columns[place] for place in block], _stacked(headings[0], "b", "l"), room),
            r"\midrule",
        ]
        for heading, own in zip(headings[1:], numbers, strict=True):
            lines.append(_row([_stacked(heading, "t", "l", r"\enspace{}"), *(own[place] for place in block)]))
    *tabular, end = _tabular(f"@{{}}l{'c' * size}@{{}}", lines)
    if table.footnote:
        note = _stacked(_wrapped(table.footnote, label + size * (cell + GAP)), "t", "l")
        tabular.append(_row([rf"\multicolumn{{{size + 1}}}{{@{{}}l@{{}}}}{{\footnotesize {note}}}"]))
    return "\n".join(
        [
            r"% Needs \usepackage{booktabs,graphicx}. Put it in a table environment, with a caption such as:",
            rf"% \caption{{{for_latex(table.notes[0])}}}",
            rf"\begingroup\small\setlength{{\tabcolsep}}{{{GAP // 2}pt}}\sbox0{{%",
            *tabular,
            end + "}%",
            r"\ifdim\wd0>\linewidth\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi",
            r"\ifdim\dimexpr\ht0+\dp0>.88\textheight\sbox0{\resizebox*{!}{.88\textheight}{\usebox0}}\fi",
            r"\noindent\usebox0\endgroup",
            "",
        ]
    )


def _tabular(columns: str, lines: Sequence[str]) -> list[str]:
    return [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", *lines, r"\bottomrule", r"\end{tabular}"]


def _row(cells: Iterator[str] | Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _blocks(columns: Sequence[tuple[str, ...]], most: int) -> list[list[int]]:
    """The columns' places, in blocks of at most `most`. Those under one heading stay together if they fit."""
    blocks: list[list[int]] = []
    for _, found in itertools.groupby(range(len(columns)), lambda place: columns[place][:-1]):
        places = list(found)
        if blocks and len(blocks[-1]) + len(places) <= most:
            blocks[-1] += places
        else:
            size = math.ceil(len(places) / math.ceil(len(places) / most))
            blocks += [places[start : start + size] for start in range(0, len(places), size)]
    return blocks


def _header(columns: Sequence[tuple[str, ...]], corner: str, room: float) -> Iterator[str]:
    """A line for each level of the headings. A heading with fewer levels keeps its last one on the last line."""
    depth = max(map(len, columns))
    padded = [(*column[:-1], *[""] * (depth - len(column)), column[-1]) for column in columns]
    for level in range(depth - 1):
        cells, rules, start = [""], "", 2
        for (*_, text), under in itertools.groupby(column[: level + 1] for column in padded):
            span = len(list(under))
            words = _stacked(_wrapped(text, span * (room + GAP) - GAP), "b", "c")
            # The last column has no space on its right, which a rule must not take for granted.
            is_last = start + span - 2 == len(columns)
            cells.append(rf"\multicolumn{{{span}}}{{c{'@{}' if is_last else ''}}}{{{words}}}")
            rules += rf"\cmidrule({'l' if is_last else 'lr'}){{{start}-{start + span - 1}}}" if text else ""
            start += span
        yield _row(cells) + rules
    yield _row([corner, *(_stacked(_wrapped(column[-1], room), "b", "c") for column in padded)])


def _numbers(column: Sequence[Cell]) -> list[str]:
    """Padded, so that the points stand under each other."""
    split = [cell.text.split(" ± ") for cell in column]
    longest = [max(len(each) for each in parts if not each or each[-1].isdigit()) for parts in _by_place(split)]
    written = []
    for cell, parts in zip(column, split, strict=True):
        if not cell.text[-1].isdigit():
            written.append("--" if cell.text == "-" else for_latex(cell.text))
            continue
        padded = (_phantom(most - len(part)) + _signed(part) for part, most in zip(parts, longest, strict=False))
        text = r"\,$\pm$\,".join(padded)
        text = (rf"\textbf{{{text}}}" if cell.is_bold else text) + (r"\rlap{$^\dagger$}" if cell.is_marked else "")
        if cell.interval:
            text = (
                rf"\begin{{tabular}}[t]{{@{{}}c@{{}}}}{text}\\{{\footnotesize {_signed(cell.interval)}}}\end{{tabular}}"
            )
        written.append(text)
    return written


def _by_place(split: Sequence[Sequence[str]]) -> Iterator[tuple[str, ...]]:
    return (("", *parts) for parts in itertools.zip_longest(*split, fillvalue=""))


def _phantom(digits: int) -> str:
    return rf"\phantom{{{'0' * digits}}}" if digits > 0 else ""


def _signed(numbers: str) -> str:
    return numbers.replace("-", "$-$")


def _width(text: str) -> float:
    def points(letter: str) -> float:
        if not _is_known(letter):
            return 42
        return 3 if letter in " .,:;()[]'-ijlrtf" else 7 if letter.isupper() or not letter.isascii() else 4.7

    return sum(map(points, text))


def _wrapped(text: str, width: float) -> list[str]:
    return wrapped(text, max(width, 45), _width)


def _stacked(lines: Sequence[str], place: str, alignment: str, indent: str = "") -> str:
    text = rf"\\{indent}".join(map(for_latex, lines))
    return text if len(lines) == 1 else rf"\begin{{tabular}}[{place}]{{@{{}}{alignment}@{{}}}}{text}\end{{tabular}}"
