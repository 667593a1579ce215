"""The parts that measure."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .part import Part, Row

PEER = Path(__file__).resolve().parents[2] / "benches" / "pytorch"
SPEED_PARTS = ["compare", "autotuned", "compiled"]
KERNELS = ["plain", "mma", "wgmma", "sparse"]
SEEDS = {"resnet18-new": 5, "lmrn": 3}
TIMED_MODEL, TIMED_EPOCHS, TIMED_RUNS = "resnet18-new", 100, 3
# So that a hung command leaves time for the others. Tuning takes up to 25 seconds of it.
FACEKILN_SECONDS = 90
USAGE_ERROR = 2


class Job(NamedTuple):
    model: str
    inference: bool
    batch_size: int

    @classmethod
    def of(cls, row: Row) -> "Job":
        return cls(*(row[key] for key in cls._fields))

    def __str__(self) -> str:
        return f"{self.model}-{'inference' if self.inference else 'training'}-{self.batch_size}"

    def flags(self, part: Part) -> list[object]:
        return ["--model", self.model, *["--inference"] * self.inference, *part.given("input")]


def jobs(part: Part, training_batches: list[int]) -> Iterator[list[Job]]:
    """A list for each model, of training and then of inference."""
    for inference, batches in [(False, training_batches), (True, part.options.inference_batch_size)]:
        for model in part.options.model:
            yield [Job(model, inference, batch) for batch in batches]


def close_jobs(part: Part) -> list[Job]:
    return [
        Job(model, False, batch) for batch in part.options.close_batch_size for model in part.options.model
    ]


def plain_setups(part: Part) -> list[str]:
    return ["f32-eager"] if part.device == "cpu" else ["bf16-graph", "bf16-eager"]


def profile(part: Part, job: Job, setup: str, *flags: object) -> Row | None:
    name = f"{setup}-{job}"
    optimizer = [] if job.inference else ["--optimizer", "improved-adam"]
    command = part.facekiln("profile", "--batch-size", job.batch_size, *job.flags(part), *optimizer, *flags)
    finished = part.run(name, command, FACEKILN_SECONDS)
    row = finished.verdict() | {"setup": setup}
    if finished.code == 0:
        row |= finished.values()[0][0]
    elif finished.code == USAGE_ERROR and setup in KERNELS:
        row["status"] = "skipped"
    part.save(name, row)
    return row if finished.code == 0 else None


def peer(part: Part, setup: str, wanted: list[Job]) -> None:
    """The jobs differ in their batch alone. PyTorch's rows that are in the folder are not measured again."""
    rows = [row for row in part.saved(*SPEED_PARTS) if row.get("setup") == setup]
    # Improved Adam's row is the last of a training job.
    done = {Job.of(row) for row in rows if row["inference"] or row["optimizer"] == "improved-adam"}
    wanted = [job for job in wanted if job not in done]
    if not wanted:
        return
    name, batches = f"{setup}-{wanted[0]}", ",".join(str(job.batch_size) for job in wanted)
    flags = ["--setup", setup, "--batch-size", batches, *part.given("device"), *wanted[0].flags(part)]
    finished = part.run(name, [sys.executable, PEER / "profile_step.py", *flags])
    for row in finished.values():
        part.save(f"{setup}-{Job.of(row)}", {"status": "ok"} | row)
    if finished.code != 0:
        part.save(f"{name}-unfinished", finished.verdict())


def compare(part: Part) -> None:
    likeliest, *others = plain_setups(part)
    for group in jobs(part, part.options.batch_size):
        for job in group:
            profile(part, job, "facekiln")
        peer(part, likeliest, group)
    for setup in others:
        for group in jobs(part, part.options.batch_size):
            peer(part, setup, group)


def compiled(part: Part) -> None:
    """Each job is compiled by itself, which takes minutes. A second run goes on where this one stopped."""
    precision = plain_setups(part)[0].split("-")[0]
    inference = [job for group in jobs(part, []) for job in group]
    for job in close_jobs(part) + inference:
        peer(part, f"{precision}-{part.name}", [job])


def autotuned(part: Part) -> None:
    compiled(part)


def layers(part: Part) -> None:
    for job in close_jobs(part):
        row = profile(part, job, "facekiln", "--layers", "--trace", part.options.out / f"trace-{job}.json")
        if row is None:
            continue
        name, file = f"convolutions-{job}", part.options.out / f"layers-{job}.json"
        file.write_text(json.dumps([row]))
        command = [sys.executable, PEER / "profile_convolutions.py", file, *part.given("device")]
        finished = part.run(name, command)
        part.save(name, finished.verdict() | job._asdict() | {"convolutions": finished.values()})


def families(part: Part) -> None:
    if part.device == "cpu":
        return part.skip("only a GPU has families of kernels")
    for family in reversed(KERNELS):
        for job in close_jobs(part):
            profile(part, job, family, "--layers", "--kernels", family)


def train(part: Part, name: str, model: str, *flags: object) -> None:
    folder = part.options.out / "runs" / f"{part.stamp}-{name}"
    command = ["train", part.options.data, "--out", folder, "--model", model, *part.given("input"), *flags]
    finished = part.run(name, part.facekiln(*command), FACEKILN_SECONDS)
    result = {"wall_seconds": finished.seconds} | next(iter(finished.values()), {})
    part.save(name, finished.verdict() | result)
    # Dozens of models would outweigh the rest of the report many times.
    (folder / "model.safetensors").unlink(missing_ok=True)


def training(part: Part) -> None:
    if part.options.data is None:
        return part.skip("no --data folder was given")
    if TIMED_MODEL in part.options.model:
        flags = ["--batch-size", 20, "--holdout", 2, "--epochs"]
        train(part, "tuning", TIMED_MODEL, *flags, 1)
        for run in range(TIMED_RUNS):
            train(part, f"timed-{run}", TIMED_MODEL, *flags, part.options.epochs or TIMED_EPOCHS)
    for model in part.options.model:
        for seed in range(SEEDS[model]):
            for precision in part.precisions:
                flags = ["--seed", seed, "--holdout", 2, "--precision", precision, *part.given("epochs")]
                train(part, f"accuracy-{model}-{precision}-seed{seed}", model, *flags)
