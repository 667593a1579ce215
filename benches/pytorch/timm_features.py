"""Imports timm's resnet18.a1_in1k from Hugging Face, and compares facekiln's features with timm's."""

import argparse
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import timm
import torch
from exchange import TOLERANCE, difference, run_onnx
from huggingface_hub import hf_hub_download
from PIL import Image
from torchvision.transforms import Compose
from torchvision.transforms.functional import to_tensor

NAME = "resnet18.a1_in1k"
# The two programs decode and round differently, and scale from slightly different edges.
LEAST_COSINE = 0.99


def generated_photos(folder: Path) -> list[Path]:
    random, sizes = np.random.default_rng(0), [(250, 250), (640, 480), (301, 517), (92, 112), (235, 400)]
    paths = [folder / f"{index}.jpg" for index in range(len(sizes))]
    for path, size in zip(paths, sizes, strict=True):
        blotches = Image.fromarray(random.integers(0, 256, (24, 24, 3), np.uint8))
        blotches.resize(size, Image.Resampling.BICUBIC).save(path, quality=90)
    return paths


@torch.no_grad()
def compare(program: Path, photos: list[Path], scratch: Path) -> None:
    def facekiln(*arguments: str | Path) -> None:
        subprocess.run([program, "--device", "cpu", *arguments], check=True, stdout=sys.stderr)

    def embed(folder: Path) -> np.ndarray:
        facekiln("embed", scratch / "model", folder, "--raw", "--out", folder.with_suffix(".npy"))
        return np.asarray(np.load(folder.with_suffix(".npy")))

    hf_hub_download(f"timm/{NAME}", "config.json")
    facekiln("import", hf_hub_download(f"timm/{NAME}", "model.safetensors"), "--out", scratch / "model")
    facekiln("export", scratch / "model", "--out", scratch / "model.onnx")

    network = timm.create_model(NAME, pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    assert isinstance(transform, Compose)
    pictures = [Image.open(photo).convert("RGB") for photo in photos]
    theirs = network(torch.stack([transform(picture) for picture in pictures])).numpy()

    crops = [Compose(transform.transforms[:2])(picture) for picture in pictures]
    for folder in ("crops", "photos"):
        (scratch / folder).mkdir()
    for index, (crop, photo) in enumerate(zip(crops, photos, strict=True)):
        crop.save(scratch / f"crops/{index:06}.png")
        (scratch / f"photos/{index:06}{photo.suffix}").write_bytes(photo.read_bytes())
    engine = difference(embed(scratch / "crops"), theirs)
    exported = difference(
        run_onnx(scratch / "model.onnx", np.stack([to_tensor(it) for it in crops]), 5)[0], theirs
    )
    cosines = torch.cosine_similarity(torch.tensor(embed(scratch / "photos")), torch.tensor(theirs))
    print(f"on timm's pixels: facekiln differs by {engine:.1e}, and its ONNX by {exported:.1e}")
    print(
        f"from {len(photos)} files: cosine {cosines.mean():.5f} on average, and {cosines.min():.5f} at least"
    )
    if not (max(engine, exported) <= TOLERANCE and cosines.min() >= LEAST_COSINE):
        sys.exit("facekiln's features are not timm's")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="the facekiln binary")
    parser.add_argument("photos", type=Path, nargs="*", help="by default, five generated JPEGs")
    arguments = parser.parse_args()
    with TemporaryDirectory() as name:
        compare(arguments.program, arguments.photos or generated_photos(Path(name)), Path(name))


if __name__ == "__main__":
    main()
