"""Times `facekiln embed` on a folder of JPEGs, beside PyTorch in f32 and ONNX Runtime on the same cores.

    embedding.py target/release/facekiln MODEL PHOTOS [--count 5000] [--side 112]

facekiln's time is the whole process. The peers' times leave out imports, loading and compiling, and each gets the
fastest of its set-ups in a short trial.
"""

import argparse
import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from load_model import load_model, read_metadata
from loading import CORES, copy_photos, link_set
from networks import shape
from torch.utils.data import DataLoader, Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder

BATCH = 40
TRIAL_IMAGES = 5 * BATCH
Embed = Callable[[torch.Tensor], torch.Tensor]


def faces(folder: Path, model: Path) -> ImageFolder:
    metadata = read_metadata(model)
    stored, wanted = shape(json.loads(metadata["preprocessing"])["resize"]), shape(metadata["input"])
    grey = [transforms.Grayscale()] if wanted[2] == 1 else []
    steps = [
        *grey,
        transforms.Resize(stored[:2]),
        transforms.CenterCrop(wanted[:2]),
        transforms.PILToTensor(),
    ]
    return ImageFolder(folder, transforms.Compose(steps))


def pytorch(model: Path, compiled: bool) -> Embed:
    network = load_model(model).to(memory_format=torch.channels_last)
    embed = torch.compile(network.embed, options={"freezing": True}) if compiled else network.embed
    return lambda pixels: embed(pixels.contiguous(memory_format=torch.channels_last))


def onnx_runtime(exported: Path) -> Embed:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = CORES
    session = onnxruntime.InferenceSession(exported, options, providers=["CPUExecutionProvider"])
    feed, output = session.get_inputs()[0].name, session.get_outputs()[0].name
    return lambda pixels: torch.from_numpy(session.run([output], {feed: pixels.numpy()})[0])


@torch.no_grad()
def run(embed: Embed, images: ImageFolder, workers: int) -> tuple[float, torch.Tensor]:
    started = time.perf_counter()
    loader = DataLoader(images, batch_size=BATCH, num_workers=workers)
    rows = torch.cat([torch.nn.functional.normalize(embed(pixels / 255)) for pixels, _ in loader])
    return time.perf_counter() - started, rows


def time_peer(setups: dict[str, Embed], images: ImageFolder) -> tuple[str, float, torch.Tensor]:
    for embed in setups.values():
        run(embed, Subset(images, range(2 * BATCH)), 0)
    trial = Subset(images, range(min(TRIAL_IMAGES, len(images))))
    choices = [(name, workers) for name in setups for workers in (0, CORES)]
    name, workers = min(choices, key=lambda choice: run(setups[choice[0]], trial, choice[1])[0])
    return f"{name}, {workers} workers", *run(setups[name], images, workers)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("binary", type=Path)
    parser.add_argument("model", type=Path, help="one with facekiln's own preprocessing, and no alignment")
    parser.add_argument("photos", type=Path)
    parser.add_argument("--count", type=int, default=5000, help=f"a multiple of {BATCH}, from {2 * BATCH}")
    parser.add_argument("--side", type=int, help="encodes the photos again at this size, at quality 90")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, out, exported = Path(scratch, "set"), Path(scratch, "rows.npy"), Path(scratch, "model.onnx")
        link_set(copy_photos(options.photos, options.side, False, Path(scratch)), options.count, folder)
        subprocess.run([options.binary, "export", options.model, "--out", exported], check=True)
        started = time.perf_counter()
        subprocess.run(
            [options.binary, "embed", options.model, folder, "--out", out, "--device=cpu"], check=True
        )
        seconds = time.perf_counter() - started
        print(json.dumps({"by": "facekiln", "cores": CORES, "seconds": round(seconds, 2)}), flush=True)

        images, rows = faces(folder, options.model), torch.from_numpy(np.load(out))
        images.samples.sort()
        peers = {
            "PyTorch": {"eager": pytorch(options.model, False), "compiled": pytorch(options.model, True)},
            "ONNX Runtime": {"optimised": onnx_runtime(exported)},
        }
        for peer, setups in peers.items():
            setup, theirs, their_rows = time_peer(setups, images)
            figures = {"seconds": round(theirs, 2), "ratio": round(theirs / seconds, 2)}
            least = float((rows * their_rows).sum(1).min())
            print(json.dumps({"by": peer, "setup": setup, **figures, "least_cosine": least}), flush=True)


if __name__ == "__main__":
    main()
