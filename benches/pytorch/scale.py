"""Times `inspect`, `pack` and a hundred training steps on generated sets, with their peak memory.

    scale.py target/release/facekiln [--images 100000 1000000] [--folders] [train's flags]

A set has ten of recordio.py's images a person. Memory is the peak of the process's anonymous pages, so
mapped files do not count. It needs Linux.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from recordio import SIDE, faces, write_records

IMAGES_A_PERSON = 10
STEPS = 100


def write_folders(folder: Path, images: Iterator[tuple[int, bytes]]) -> None:
    for number, (person, image) in enumerate(images):
        if number % IMAGES_A_PERSON == 0:
            (folder / str(person)).mkdir()
        (folder / str(person) / f"{number}.pgm").write_bytes(image)


def anonymous_megabytes(process: int) -> float:
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("RssAnon")) * 1024 / 1e6


def measure(command: list[str | Path], metrics: Path | None = None) -> dict[str, float]:
    """With `metrics`, it also gives the time at which the first and the last step were recorded."""
    started, peak, found = time.perf_counter(), 0.0, dict[str, float]()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, anonymous_megabytes(process.pid))
            if metrics and metrics.exists() and "last_step" not in found:
                steps = metrics.read_bytes().count(b"\n")
                for name, step in ("first_step", 1), ("last_step", STEPS):
                    if steps >= step:
                        found.setdefault(name, time.perf_counter() - started)
            time.sleep(0.01)
    assert process.returncode == 0
    return found | {"seconds": time.perf_counter() - started, "peak_megabytes": peak}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("binary", type=Path)
    parser.add_argument("--images", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--folders", action="store_true", help="a folder a person, not RecordIO")
    options, flags = parser.parse_known_args()
    shape = ["--input", f"{SIDE}x{SIDE}x1"]
    for count in options.images:
        with tempfile.TemporaryDirectory() as scratch:
            data, pack, run = (Path(scratch, name) for name in ("set", "set.pack", "run"))
            data.mkdir()
            (write_folders if options.folders else write_records)(
                data, faces(count // IMAGES_A_PERSON, IMAGES_A_PERSON)
            )
            # Or the first commands would share the machine with the writing of the set.
            os.sync()
            train: list[str | Path] = ["train", data, "--out", run, "--steps", str(STEPS), *flags]
            commands: list[list[str | Path]] = [["inspect", data], ["pack", data, "--out", pack], train]
            for command in commands:
                found = measure([options.binary, *command, *shape], run / "metrics.jsonl")
                rounded = {key: round(value, 2) for key, value in found.items()}
                print(json.dumps({"images": count, "command": command[0]} | rounded), flush=True)


if __name__ == "__main__":
    main()
