"""Repeats in PyTorch, in f64, the training that tests/parity recorded from the reference, and compares.

The record is a safetensors file. It holds the starting weights under `start/`, each step's images, labels and
dropout factors under `batch/STEP/`, the images for inference as `unseen`, and the reference's results under
`expected/`.
"""

import argparse
import json
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from improved_adam import ImprovedAdam
from load_model import read_metadata
from losses import JointLoss, margin_loss, scaled_cosines
from networks import Architecture, FaceNetwork
from safetensors.torch import load_file
from torch import Tensor

TOLERANCE = 1e-9

Tensors = dict[str, Tensor]


def under(prefix: str, tensors: Tensors) -> Tensors:
    return {name.removeprefix(prefix): it for name, it in tensors.items() if name.startswith(prefix)}


def optimizer(
    name: str, network: FaceNetwork, weight_decay: float
) -> tuple[Callable[[float], None], Callable[[], None]]:
    """Returns a step at a given rate, and what ends the training."""
    if name.startswith("improved-adam"):
        per_weight = name.endswith("per-weight")
        improved = ImprovedAdam(network.parameters(), weight_decay=weight_decay, per_weight_memory=per_weight)
        return improved.step, improved.settle
    groups = [{"params": it, "weight_decay": weight_decay * (it.dim() > 1)} for it in network.parameters()]
    stock = torch.optim.Adam(groups) if name == "adam" else torch.optim.SGD(groups, momentum=0.9)

    def step(rate: float) -> None:
        for group in stock.param_groups:
            group["lr"] = rate
        stock.step()

    return step, lambda: None


def train(record: Tensors, metadata: dict[str, str], name: str) -> Iterator[tuple[str, Tensor]]:
    """Trains with one optimizer, and yields each result under its name in the record."""
    classes, width = record[f"expected/{name}/centres"].shape
    network = Architecture.from_metadata(metadata).network(classes).double()
    network.load_state_dict(under("start/", record), strict=True)
    loss = JointLoss(classes, width).double()
    update, finish = optimizer(name, network, float(metadata["weight_decay"]))
    margin = json.loads(metadata["margin"])

    def classify(embedding: Tensor) -> Tensor:
        layer = network.classifier()
        return (
            scaled_cosines(embedding, layer.get_parameter("weight"), margin["scale"])
            if margin
            else layer(embedding)
        )

    for step, rate in enumerate(json.loads(metadata["rates"])):
        batch = under(f"batch/{step}/", record)
        embedding = network.embed(batch["images"].permute(0, 3, 1, 2))
        logits = classify(embedding * batch["dropout"])
        labels = batch["labels"].long()
        if margin:
            terms = margin_loss(logits, labels, **margin) * torch.tensor([1, 1, 0, 0, 0])
        else:
            terms = loss(embedding, logits, labels)
        network.zero_grad()
        terms[0].backward()
        yield f"{name}/{step}/embedding", embedding
        yield f"{name}/{step}/logits", logits
        yield f"{name}/{step}/loss", terms
        # The second step is the first with moved centres, and so with every term of the loss.
        if step == 1 and name == metadata["optimizers"].split()[0]:
            for key, it in network.named_parameters():
                yield f"gradient/{key}", torch.zeros_like(it) if it.grad is None else it.grad
        update(rate)

    finish()
    state = network.state_dict().items()
    yield from ((f"{name}/final/{key}", it) for key, it in state if not key.endswith("num_batches_tracked"))
    yield f"{name}/centres", loss.centres
    embedding = network.eval().embed(record["unseen"].permute(0, 3, 1, 2))
    yield f"{name}/inferred/embedding", embedding
    yield f"{name}/inferred/logits", classify(embedding)


def relative_error(found: Tensor, expected: Tensor) -> float:
    """The largest difference, as a share of the largest element. NaN counts as infinite."""
    if found.shape != expected.shape:
        return math.inf
    error = (found.detach() - expected).abs().max() / expected.abs().max().clamp_min(sys.float_info.min)
    return error.nan_to_num(math.inf).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("record", type=Path)
    path = parser.parse_args().record
    record, metadata = load_file(path), read_metadata(path)
    expected = under("expected/", record)
    errors = {
        key: relative_error(found, expected.pop(key))
        for name in metadata["optimizers"].split()
        for key, found in train(record, metadata, name)
    }
    worst = max(errors, key=errors.__getitem__)
    print(f"{metadata['model']}: {len(errors)} tensors, the worst is {worst} at {errors[worst]:.1e}")
    faults = [f"{key} differs by {error:.1e}" for key, error in errors.items() if error > TOLERANCE]
    faults += [f"PyTorch has no {key}" for key in expected]
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
