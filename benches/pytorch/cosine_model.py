"""Checks that a model from ArcFace or CosFace names by cosine, as a plain PyTorch network and as ONNX."""

import argparse
from pathlib import Path

import torch
from exchange import run_onnx
from load_model import load_model, read_metadata
from losses import scaled_cosines
from networks import shape


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("onnx", type=Path)
    arguments = parser.parse_args()
    network, metadata = load_model(arguments.model), read_metadata(arguments.model)
    height, width, channels = shape(metadata["input"])
    images = torch.rand(5, channels, height, width, generator=torch.Generator().manual_seed(0))
    embedding, scale = network.embed(images), float(metadata["cosine_scale"])
    expected = scaled_cosines(embedding, network.classifier().get_parameter("weight"), scale)
    plain = network.classifier()(embedding) * scale / embedding.norm(dim=1, keepdim=True)
    exported = torch.from_numpy(run_onnx(arguments.onnx, images.numpy(), 2)[1])
    for found in (plain, exported):
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)


if __name__ == "__main__":
    main()
