"""Checks that TensorBoard reads from a run's events just what its metrics.jsonl and timings.jsonl hold."""

import json
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
from tensorboard.util import tensor_util

TAGS = {
    "step": {key: f"train/{key}" for key in ("loss", "softmax", "center", "triplet", "penalty", "lr")},
    "epoch": {"loss": "train/epoch_loss", "accuracy": "holdout/accuracy", "holdout_loss": "holdout/loss"},
}
Curves = dict[str, list[tuple[int, np.float32]]]


def recorded(run: Path) -> Curves:
    curves: Curves = defaultdict(list)
    for line in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()):
        for key, tag in TAGS[line["event"]].items():
            if line[key] is not None:
                curves[tag].append((line.get("step") or line["steps"], np.float32(line[key])))
    for line in map(json.loads, (run / "timings.jsonl").read_text().splitlines()):
        for tag, key in [("speed/images_per_second", "images"), ("speed/wait_for_input", "waiting")]:
            curves[tag].append((line["steps"], np.float32(line[key] / line["seconds"])))
    return curves


def as_scripts_read(run: Path) -> Curves:
    events = event_accumulator.EventAccumulator(str(run)).Reload()
    tags = events.Tags()["scalars"]
    return {tag: [(event.step, np.float32(event.value)) for event in events.Scalars(tag)] for tag in tags}


def as_the_server_reads(run: Path) -> Curves:
    events = plugin_event_accumulator.EventAccumulator(str(run)).Reload()
    return {
        tag: [(it.step, np.float32(tensor_util.make_ndarray(it.tensor_proto))) for it in events.Tensors(tag)]
        for tag in events.Tags()["tensors"]
    }


def main() -> None:
    run = Path(sys.argv[1])
    expected = recorded(run)
    assert len(expected) == 11, expected.keys()
    for read in (as_scripts_read, as_the_server_reads):
        assert read(run) == expected, f"{read.__name__}: {read(run)} is not {expected}"
    print(f"{sum(map(len, expected.values()))} values agree")


if __name__ == "__main__":
    main()
