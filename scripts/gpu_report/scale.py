"""The part that measures what many classes and streaming cost."""

import json
import sys
import tempfile
from pathlib import Path

from .part import Part
from .speed import PEER

# A name, the people, the images of each, and whether the set is streamed. The second is MS-Celeb's.
SETS = [("resident", 40, 1024, "false"), ("streamed", 79_077, 2, "true")]


def scale(part: Part) -> None:
    """`lmrn` from a pack. The speed is that of the second epoch by the clock, with its wait for input."""
    network = ["--model", "lmrn", *part.given("input")]
    for name, people, images_each, streams in SETS:
        with tempfile.TemporaryDirectory() as scratch:
            pack, run = Path(scratch, "set.pack"), Path(scratch, "run")
            recipe = ["--batch-size", 512, "--epochs", 2, "--holdout", 0, f"--stream={streams}"]
            commands: dict[str, list[object]] = {
                "generate": [sys.executable, PEER / "recordio.py", scratch, people, images_each],
                "pack": part.facekiln("pack", scratch, "--out", pack, *network),
                "train": part.facekiln("train", pack, "--out", run, *network, *recipe),
            }
            for step, command in commands.items():
                row = part.run(f"{name}-{step}", command).verdict()
                if row["status"] != "ok":
                    break
            else:
                epoch = json.loads((run / "timings.jsonl").read_text().splitlines()[-1])
                row["images_per_second"] = epoch["images"] / epoch["seconds"]
                row["waiting"] = epoch["waiting"] / epoch["seconds"]
            part.save(name, row | {"classes": people})
