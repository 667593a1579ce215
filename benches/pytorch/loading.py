"""Times the loading of a folder of JPEGs, beside torchvision's ImageFolder on the same cores.

    loading.py target/release/facekiln PHOTOS [--count 10000 100000] [--side 112] [--input 64x64x1]

The JPEGs below PHOTOS are repeated, as hard links, into a temporary set of each size.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

IMAGES_A_PERSON = 50
CORES = len(os.sched_getaffinity(0))


def copy_photos(photos: Path, side: int | None, progressive: bool, folder: Path) -> list[Path]:
    copies = []
    for index, photo in enumerate(sorted(photos.rglob("*.jpg"))):
        copies.append(folder / f"{index}.jpg")
        if side is None and not progressive:
            copies[-1].write_bytes(photo.read_bytes())
        elif side is None:
            Image.open(photo).save(copies[-1], quality="keep", progressive=True)
        else:
            Image.open(photo).resize((side, side)).save(copies[-1], quality=90, progressive=progressive)
    return copies


def link_set(photos: list[Path], count: int, folder: Path) -> None:
    for index in range(count):
        person = folder / str(index // IMAGES_A_PERSON)
        person.mkdir(parents=True, exist_ok=True)
        os.link(photos[index % len(photos)], person / f"{index}.jpg")


def time_facekiln(binary: Path, folder: Path, shape: str, count: int) -> float:
    """The whole process, which also hashes each file and looks for duplicates."""
    started = time.perf_counter()
    found = subprocess.check_output([binary, "inspect", folder, "--input", shape, "--json"])
    seconds = time.perf_counter() - started
    assert json.loads(found)["images"] == count
    return seconds


def peak_megabytes(binary: Path, folder: Path, shape: str) -> float:
    """By GNU time, since a child of this process would count PyTorch's memory as its own."""
    command: list[str | Path] = ["time", "--format", "%M", binary, "inspect", folder, "--input", shape]
    return int(subprocess.run(command, capture_output=True, check=True).stderr.split()[-1]) * 1024 / 1e6


def time_torchvision(folder: Path, shape: str, count: int, workers: int) -> float:
    """Without the imports. Grey comes before the resize and bytes stay bytes, which is the quickest way."""
    height, width, channels = map(int, shape.split("x"))
    grey = [transforms.Grayscale()] if channels == 1 else []
    steps = transforms.Compose([*grey, transforms.Resize((height, width)), transforms.PILToTensor()])
    started = time.perf_counter()
    loader = DataLoader(
        ImageFolder(folder, steps), batch_size=max(1, min(256, count // 16)), num_workers=workers
    )
    assert sum(len(labels) for _, labels in loader) == count
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("binary", type=Path)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--count", type=int, nargs="+", default=[10_000])
    parser.add_argument("--side", type=int, help="encodes the photos again at this size, at quality 90")
    parser.add_argument("--progressive", action="store_true", help="encodes the photos again as progressive")
    parser.add_argument("--input", default="64x64x1")
    parser.add_argument("--rounds", type=int, default=3, help="the best is reported")
    parser.add_argument("--alone", action="store_true", help="leaves torchvision out")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        photos = copy_photos(options.photos, options.side, options.progressive, Path(scratch))
        for count in options.count:
            folder = Path(scratch, f"set{count}")
            link_set(photos, count, folder)
            ours, theirs = [], []
            for _ in range(options.rounds):
                ours.append(time_facekiln(options.binary, folder, options.input, count))
                if not options.alone:
                    theirs.append(time_torchvision(folder, options.input, count, CORES))
            row = {"images": count, "cores": CORES, "seconds": min(ours)}
            row["peak_megabytes"] = peak_megabytes(options.binary, folder, options.input)
            if theirs:
                row |= {"torchvision_seconds": min(theirs), "ratio": min(theirs) / min(ours)}
            print(json.dumps({key: round(value, 2) for key, value in row.items()}), flush=True)


if __name__ == "__main__":
    main()
