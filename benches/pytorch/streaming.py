"""Times the loader alone, from RecordIO and from packs, beside PyTorch's DataLoader on the same records.

    streaming.py target/release/facekiln PHOTOS [--count 50000]

The JPEGs below PHOTOS are saved again at 112x112 and quality 95, as InsightFace's sets are, and repeated.
It builds and runs `cargo bench --bench loader`, unless --loader names that program.
"""

import argparse
import io
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import torch
from PIL import Image
from recordio import Records, write_records
from torch.utils.data import DataLoader, Dataset
from torchvision.io import ImageReadMode, decode_jpeg
from torchvision.transforms.v2 import functional

IMAGES_A_PERSON = 50
CORES = len(os.sched_getaffinity(0))
# A network's flags, and the side and channels at which its images are stored.
NETWORKS = [("--model lmrn", 144, 1), ("--input 112x112x3", 112, 3), ("--model resnet18-new", 64, 1)]


def encode(photo: Path) -> bytes:
    encoded = io.BytesIO()
    Image.open(photo).resize((112, 112)).save(encoded, "JPEG", quality=95)
    return encoded.getvalue()


def decoders(side: int, channels: int) -> dict[str, Callable[[bytes], object]]:
    """Bytes stay bytes, and grey comes straight from the JPEG's luma, which is the quickest way."""

    def pillow(encoded: bytes) -> object:
        image = Image.open(io.BytesIO(encoded))
        if channels == 1:
            image.draft("L", image.size)
        return functional.pil_to_tensor(image.resize((side, side), Image.Resampling.BILINEAR))

    def torchvision(encoded: bytes) -> object:
        mode = ImageReadMode.GRAY if channels == 1 else ImageReadMode.RGB
        image = decode_jpeg(torch.frombuffer(bytearray(encoded), dtype=torch.uint8), mode)
        return functional.resize(image, [side, side])

    return {"pillow": pillow, "torchvision": torchvision}


def pytorch_rate(records: Records) -> float:
    """From its first batch on, so that starting the workers does not count."""
    loader = DataLoader(cast(Dataset[Any], records), batch_size=128, shuffle=True, num_workers=CORES)
    batches = iter(loader)
    next(batches)
    started = time.perf_counter()
    return sum(len(labels) for _, labels in batches) / (time.perf_counter() - started)


def facekiln_rate(loader: list[str], data: Path, flags: str) -> float:
    # The repeated photos are copies of each other, so none is held out.
    printed = subprocess.check_output([*loader, data, "--holdout", "0", *flags.split()])
    return float(json.loads(printed)["images_per_second"])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("binary", type=Path)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--count", type=int, default=50_000)
    parser.add_argument("--rounds", type=int, default=3, help="the best is reported")
    parser.add_argument("--loader", default="cargo bench --quiet --bench loader --")
    options = parser.parse_args()
    loader, photos = (
        options.loader.split(),
        [encode(photo) for photo in sorted(options.photos.rglob("*.jpg"))],
    )
    with tempfile.TemporaryDirectory() as scratch:
        folder, whole, fitted = Path(scratch), Path(scratch, "whole.pack"), Path(scratch, "fitted.pack")
        write_records(folder, ((n // IMAGES_A_PERSON, photos[n % len(photos)]) for n in range(options.count)))
        records = folder / "train.rec"
        subprocess.run([options.binary, "pack", records, "--out", whole], check=True, capture_output=True)
        for flags, side, channels in NETWORKS:
            packing = [options.binary, "pack", records, "--out", fitted, *flags.split()]
            subprocess.run(packing, check=True, capture_output=True)
            best: dict[str, float] = {}
            for _ in range(options.rounds):
                rates = {data.name: facekiln_rate(loader, data, flags) for data in (records, whole, fitted)}
                rates |= {
                    name: pytorch_rate(Records(folder, it)) for name, it in decoders(side, channels).items()
                }
                best = {name: max(rate, best.get(name, 0)) for name, rate in rates.items()}
            ratio = round(best[records.name] / max(best["pillow"], best["torchvision"]), 2)
            row = {name: round(rate) for name, rate in best.items()}
            print(json.dumps({"network": flags, "cores": CORES} | row | {"ratio": ratio}), flush=True)


if __name__ == "__main__":
    main()
