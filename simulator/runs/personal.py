"""Each client's own weights, as a file in the run folder."""

from pathlib import Path
from urllib.parse import quote

import numpy as np
import safetensors.torch

from simulator.evaluation.evaluator import Models
from simulator.federation.federation import Federation
from simulator.federation.messages import Message
from simulator.federation.pack import Pack
from simulator.federation.surveys import survey_in_chunks
from simulator.models.building import unpublished
from simulator.models.tying import named_aliases, owners
from simulator.runs.files import fitting_name, replace_file, writing


def file_of(path: Path, client: object) -> Path:
    return path / fitting_name(quote(str(client), safe="", errors="surrogatepass"), ".safetensors")


def save_personal(path: Path, fed: Federation, models: Models) -> None:
    """Every rank must call it, and writes for the clients of its packs.

    A file holds what differs from the global model or, if there is none, the whole `state_dict`.
    """
    if (personal := models.personal) is None:
        return

    def work(pack: Pack) -> dict[str, Message]:
        weights, trainer = personal(pack), pack.resources.trainer
        shared = fed.narrow(models.shared, pack.width)
        names = {id(tensor): name for name, tensor in trainer.layout.held().items()}
        entries = [(key, names.get(id(t)), t) for key, t in unpublished(trainer.module, owners(trainer.module)).items()]
        aliases = named_aliases(trainer.module)
        with writing(path):
            path.mkdir(exist_ok=True)
        for member, client in enumerate(fed.data.names[pack.clients]):
            own = {
                key: weights[name][member] if name in weights else shared.get(name or "", tensor)
                for key, name, tensor in entries
                if name in weights or models.global_model == "none"
            }
            own |= {key: alias.of(own[key]) for key, alias in aliases.items() if key in own}
            tensors = {key: tensor.detach().cpu().contiguous().clone() for key, tensor in own.items()}
            # The last checkpoint can give these again, so thousands of them need not wait for the disk.
            replace_file(file_of(path, client), safetensors.torch.save(tensors, {"format": "pt"}), synced=False)
        return {}

    clients = fed.data.among_seen(np.arange(fed.data.population))
    fed.on_safe_route(lambda: list(survey_in_chunks(fed, clients, work, models.adapts, models.widths)))
