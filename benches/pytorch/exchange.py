"""The two ends of the test of `import` and `export` in tests/parity.

`save` writes a folder for each case, with a network's weights as its users would save them, five images and
PyTorch's outputs. The test adds facekiln's embeddings and its ONNX file. `compare` runs that, and compares all three.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
import torch
from networks import Architecture, FaceNetwork, Shape, shape
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor, nn
from torchvision.models import ResNet18_Weights
from torchvision.transforms.functional import normalize

TOLERANCE = 1e-4
IMAGES = 5


class Case(NamedTuple):
    model: str
    input: str
    classes: int
    form: str
    levels: int = 3
    preprocessing: str = "stretch"


CASES = [
    Case("lightcnn9", "128x128x1", 79, "legacy module"),
    Case("lightcnn9", "32x32x3", 2, "whole"),
    Case("lightcnn29", "128x128x1", 17, "legacy"),
    Case("lightcnn29v2", "128x128x1", 80, "zip module"),
    Case("lmrn", "128x128x1", 40, "zip"),
    Case("lmrn", "32x32x1", 3, "bare", levels=4),
    Case("resnet18", "224x224x3", 1000, "channels-last", preprocessing="torchvision"),
    Case("resnet18", "64x64x1", 10, "bare"),
    Case("resnet18-new", "64x64x1", 40, "safetensors"),
]


def write_images(folder: Path, image: Shape) -> None:
    """Blotches under noise, so that they differ both in the large and at every pixel."""
    (folder / "images").mkdir(parents=True)
    blotches = nn.functional.interpolate(torch.rand(IMAGES, image.channels, 4, 4), image[:2])
    for index, pixels in enumerate((200 * blotches + 55 * torch.rand_like(blotches)).byte()):
        Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).numpy()).save(folder / f"images/{index}.png")


def read_images(folder: Path) -> Tensor:
    pixels = np.stack(
        [np.atleast_3d(np.array(Image.open(it))) for it in sorted((folder / "images").iterdir())]
    )
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 255


def randomise(network: FaceNetwork, images: Tensor) -> None:
    """Weights that carry the image through to the embedding, and statistics near those of a batch."""
    for name, layer in network.named_modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            gain = 0.3 if ".conv2." in f"{name}." else 0.9
            layer.weight.normal_(0, gain * layer.weight[0].numel() ** -0.5)
        elif isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 0.999
            layer.weight.uniform_(0.5, 1.5)
            layer.bias.normal_(0, 0.3)
    if any(isinstance(layer, nn.BatchNorm2d) for layer in network.modules()):
        network.train().embed(images[:3].flip(3))
    network.eval()


def write_weights(network: FaceNetwork, form: str, path: Path) -> None:
    if form == "whole":
        torch.save(network, path)
    elif form == "safetensors":
        save_file(network.state_dict(), path)
    elif form == "bare":
        torch.save(network.state_dict(), path)
    elif form == "channels-last":
        state = network.state_dict().items()
        strided = {
            k: v.contiguous(memory_format=torch.channels_last) if v.dim() == 4 else v for k, v in state
        }
        torch.save(strided, path)
    else:
        optimizer = torch.optim.SGD(network.classifier().parameters(), momentum=0.9)
        network.classifier().weight.grad = torch.zeros_like(network.classifier().get_parameter("weight"))
        optimizer.step()
        checkpoint = {
            "epoch": 80,
            "arch": "LightCNN",
            "state_dict": (nn.DataParallel(network) if "module" in form else network).state_dict(),
            "prec1": torch.tensor(99.0),
            "optimizer": optimizer.state_dict(),
        }
        torch.save(checkpoint, path, _use_new_zipfile_serialization="zip" in form)


@torch.no_grad()
def save(root: Path) -> None:
    torch.manual_seed(0)
    expected = {}
    for case in CASES:
        name = f"{case.model}-{case.input}"
        write_images(root / name, shape(case.input))
        images = read_images(root / name)
        if case.preprocessing == "torchvision":
            preset = ResNet18_Weights.IMAGENET1K_V1.transforms()
            images = normalize(images, preset.mean, preset.std)
        network = Architecture(case.model, case.levels, shape(case.input)).network(case.classes)
        randomise(network, images)
        embedding = network.embed(images)
        np.savez(root / name / "pytorch.npz", embedding=embedding, logits=network.classifier()(embedding))
        write_weights(network, case.form, root / name / "weights")
        expected[name] = {key: getattr(case, key) for key in ("model", "input", "classes", "preprocessing")}
    (root / "cases.json").write_text(json.dumps(expected))
    write_images(root / "own", Shape(9, 14, 3))


def run_onnx(path: Path, images: np.ndarray, batch: int) -> list[np.ndarray]:
    """Each of the graph's outputs."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    runs = [session.run(None, {"images": images[at : at + batch]}) for at in range(0, len(images), batch)]
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    assert runs[0][1].shape[1] == len(classes)
    return [np.concatenate(parts) for parts in zip(*runs, strict=True)]


def difference(found: np.ndarray, expected: np.ndarray) -> float:
    assert found.shape == expected.shape, (found.shape, expected.shape)
    return float(np.nan_to_num(np.abs(found - expected), nan=np.inf).max())


def compare(folder: Path) -> bool:
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    images, errors = read_images(folder).numpy(), {}
    for batch in (1, IMAGES):
        ours = np.load(folder / f"facekiln-{batch}.npy")
        embedding, logits = run_onnx(folder / "model.onnx", images, batch)
        errors[f"ONNX Runtime at {batch}"] = difference(ours, embedding)
        if folder.name != "own":
            theirs = np.load(folder / "pytorch.npz")
            errors[f"PyTorch at {batch}"] = difference(ours, theirs["embedding"])
            errors[f"their logits at {batch}"] = difference(logits, theirs["logits"])
    apart = difference(ours[0], ours[1])
    assert apart > 1000 * TOLERANCE, f"{folder.name} hardly tells its images apart"
    figures = ", ".join(f"{name} {error:.1e}" for name, error in errors.items())
    print(f"{folder.name}: values up to {np.abs(ours).max():.1f}, {figures}")
    return max(errors.values()) <= TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=["save", "compare"])
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    if arguments.stage == "save":
        save(arguments.folder)
    elif failed := [
        it.parent.name for it in sorted(arguments.folder.glob("*/images")) if not compare(it.parent)
    ]:
        sys.exit(f"past {TOLERANCE}: {', '.join(failed)}")


if __name__ == "__main__":
    main()
