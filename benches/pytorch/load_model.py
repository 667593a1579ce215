"""Builds the network that each model.safetensors describes, and loads the file into it with strict=True."""

import argparse
import json
import sys
from pathlib import Path

from networks import Architecture, FaceNetwork
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file


def read_metadata(path: Path) -> dict[str, str]:
    with safe_open(path, "pt") as file:
        return dict(file.metadata() or {})


def load_model(path: Path) -> FaceNetwork:
    """Returns the network in evaluation mode. It takes N x C x H x W pixels from 0 to 1.

    Where the metadata's `preprocessing` has a mean and a deviation, the caller takes those out first.
    """
    metadata = read_metadata(path)
    if missing := {"model", "levels", "input", "classes"} - metadata.keys():
        raise ValueError(f"its metadata has no {', '.join(sorted(missing))}")
    network = Architecture.from_metadata(metadata).network(len(json.loads(metadata["classes"])))
    # A plain dict carries no version, and PyTorch would then make up any missing num_batches_tracked.
    tensors = load_file(path)
    if missing := network.state_dict().keys() - tensors.keys():
        raise ValueError(f"it has no {', '.join(sorted(missing))}")
    network.load_state_dict(tensors, strict=True)
    return network.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    for path in parser.parse_args().files:
        try:
            network = load_model(path)
        except (OSError, RuntimeError, SafetensorError, ValueError) as error:
            sys.exit(f"cannot load {path}: {error}")
        print(f"{path}: loaded {len(network.state_dict())} tensors into {type(network).__name__}")


if __name__ == "__main__":
    main()
