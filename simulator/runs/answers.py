"""The answers that a run's model has generated for the held-out prompts, as a file to read."""

import json
from pathlib import Path

import numpy as np

from simulator.data.columns import Tree
from simulator.data.federated import FederatedData
from simulator.data.inputs import INPUT_IDS
from simulator.models.language.answers import Answering
from simulator.runs.files import replace_file
from simulator.tasks.next_token import prompt_and_answer
from simulator.tasks.text_scores import TEXT_SCORES


def save_answers(
    path: Path, answering: Answering, data: FederatedData, outputs: dict[str, tuple[np.ndarray, np.ndarray]]
) -> None:
    """`outputs` has some rows of each split, and their answers. A 0 fills these up, and so each token is 1 more."""
    lines = []
    for name, (rows, answers) in outputs.items():
        split = data.held_out[name]
        assert isinstance(split.x, Tree)
        assert isinstance(split.target, Tree)
        for owner, x, y, own in zip(split.owner[rows], split.x[rows], split.target[rows], answers, strict=True):
            prompt, wanted = map(answering.text, prompt_and_answer(x[INPUT_IDS].tolist(), y.tolist(), len(x) > 1))
            answer = answering.text((own[own > 0] - 1).tolist())
            line = {"split": name, "client": data.names[owner].item() if owner >= 0 else None}
            line |= {"prompt": prompt, "reference": wanted, "answer": answer}
            line |= {key: score(answer, wanted) for key, score in TEXT_SCORES.items()}
            lines.append(json.dumps(line, ensure_ascii=False) + "\n")
    replace_file(path, "".join(lines))
