"""Federated training written out by hand. It shares no code with the simulator, and doesn't use torch.optim."""

import copy

import torch
import torch.nn.functional as F


def train(model, arrays, rounds, rates=None, **settings):
    """Every client trains in every round, on its samples in the file's order. Returns the weights and the losses."""
    x, y, client = (torch.as_tensor(arrays[key]) for key in ("x", "y", "client"))
    losses = []
    for number in range(rounds):
        if rates:
            settings["lr"] = rates[number]
        mean = {name: torch.zeros(w.shape, dtype=torch.float64) for name, w in model.state_dict().items()}
        loss = weight = 0
        for k in client.unique():
            local, size = copy.deepcopy(model), int((client == k).sum())
            seen = _train_client(local, x[client == k], y[client == k], **settings)
            for name, w in local.state_dict().items():
                mean[name] += w.double() * size / len(y)
            if seen:
                loss, weight = loss + size * sum(seen) / len(seen), weight + size
        kinds = {name: w.is_floating_point() for name, w in model.state_dict().items()}
        model.load_state_dict({name: w if kinds[name] else w.round() for name, w in mean.items()})
        losses.append(loss / weight)
    return model.state_dict(), losses


def _steps(size, batch_size, accumulate, epochs, steps, has_batch_norm):
    batches = [range(start, min(start + batch_size, size)) for start in range(0, size, batch_size)]
    batches = [batch for batch in batches if len(batch) > 1 or not has_batch_norm]
    epoch = [batches[start : start + accumulate] for start in range(0, len(batches), accumulate)]
    return epoch * epochs if steps is None else (epoch * steps)[:steps]


def _train_client(
    model,
    x,
    y,
    *,
    batch_size,
    lr=0.05,
    epochs=1,
    steps=None,
    accumulate=1,
    mu=0.0,
    momentum=0.0,
    nesterov=False,
    weight_decay=0.0,
    label_smoothing=0.0,
    clip=None,
    optimizer="sgd",
    amsgrad=False,
):
    has_batch_norm = any("BatchNorm" in type(layer).__name__ for layer in model.modules())
    parameters = [p for p in model.parameters() if p.requires_grad]
    anchors = [p.detach().clone() for p in parameters]
    memory = {p: [0, 0, torch.zeros(())] for p in parameters}
    seen = []
    for t, batches in enumerate(_steps(len(y), batch_size, accumulate, epochs, steps, has_batch_norm), 1):
        each = torch.cat(
            [F.cross_entropy(model(x[b]), y[b], reduction="none", label_smoothing=label_smoothing) for b in batches]
        )
        seen += each.tolist()
        reached = torch.autograd.grad(each.mean(), parameters, allow_unused=True, retain_graph=True)
        used = [p for p, gradient in zip(parameters, reached, strict=True) if gradient is not None]
        penalty = sum(((p - anchor) ** 2).sum() for p, anchor in zip(parameters, anchors, strict=True))
        gradients = torch.autograd.grad(each.mean() + mu / 2 * penalty, used)
        norm = sum((g**2).sum() for g in gradients).sqrt()
        for p, g in zip(used, gradients, strict=True):
            w, (first, second, largest) = p.data, memory[p]
            if clip is not None and norm > clip:
                g = g * clip / norm
            if optimizer == "adamw":
                w -= lr * weight_decay * w
            else:
                g = g + weight_decay * w
            if optimizer == "sgd":
                first = momentum * first + g
                w -= lr * (g + momentum * first if nesterov else first)
            else:
                first, second = 0.9 * first + 0.1 * g, 0.999 * second + 0.001 * g * g
                largest = torch.maximum(largest, second) if amsgrad else second
                w -= lr * (first / (1 - 0.9**t)) / ((largest / (1 - 0.999**t)).sqrt() + 1e-8)
            memory[p] = [first, second, largest]
    return seen
