"""The part that runs real NCCL: with one rank, and with two where there is a second GPU."""

import hashlib

from .part import Part, Row

STEPS = 20
SECONDS = 100
# Each takes two batches a step, and the sum of two does not depend on its order.
ALONE: list[object] = ["--accumulate", 2]
SHARED: dict[str, list[object]] = {"one-rank": ["--gpus", 1, *ALONE], "two-ranks": ["--gpus", 2]}
ABSENT = ["was not found", "needs a GPU of its own"]


def train(part: Part, name: str, model: str, flags: list[object]) -> Row:
    folder = part.options.out / "runs" / f"{part.stamp}-{name}"
    command = ["train", "--out", folder, "--model", model, "--steps", STEPS, "--clip", 5, *flags]
    finished = part.run(name, part.facekiln(*command, *part.given("input")), SECONDS)
    row = finished.verdict() | next(iter(finished.values()), {})
    if finished.code is None and finished.seconds >= SECONDS:
        return row | {"status": "failed", "reason": "it hung"}
    if finished.code == 0:
        saved = folder / "model.safetensors"
        row["model_sha256"] = hashlib.sha256(saved.read_bytes()).hexdigest()
        saved.unlink()
    elif any(phrase in finished.stderr for phrase in ABSENT):
        row["status"] = "skipped"
    return row


def nccl(part: Part) -> None:
    if part.device == "cpu":
        return part.skip("only GPUs train together")
    for model in part.options.model:
        alone = train(part, f"{model}-alone", model, ALONE)
        part.save(f"{model}-alone", alone)
        for name, flags in SHARED.items() if alone["status"] == "ok" else []:
            row = train(part, f"{model}-{name}", model, flags)
            if row["status"] == "ok" and row["model_sha256"] != alone["model_sha256"]:
                row |= {"status": "failed", "reason": "its model is not that of one process without NCCL"}
            part.save(f"{model}-{name}", row)
