"""Measures how a model that was trained on a small set does on people it has never seen.

    strangers.py target/release/facekiln orl ORL [--draw N]
    strangers.py target/release/facekiln lfw LFW

ORL has s1 to s40. LFW has train/ and test/, train_landmarks.txt, test_landmarks.txt and pairs.txt. Other flags go
to `facekiln train`.
"""

import argparse
import json
import random
import shutil
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

ENROLLED_EACH = 5
PIXELS = (64, 64)


def facekiln(binary: Path, *arguments: object) -> Any:  # noqa: ANN401 - each command prints its own shape
    return json.loads(subprocess.check_output([binary, *map(str, arguments), "--json"]))


def orl(binary: Path, source: Path, scratch: Path, flags: list[str], draw: int) -> None:
    """Trains on 20 people, calibrates on 8, enrols half the images of 7, and keeps 5 as strangers."""
    roles = ["trained"] * 20 + ["others"] * 8 + ["known"] * 7 + ["strangers"] * 5
    if draw:
        random.Random(draw).shuffle(roles)
    for person, own_role in enumerate(roles, 1):
        for image in range(1, 11):
            role = "enrolled" if own_role == "known" and image <= ENROLLED_EACH else own_role
            (scratch / role / f"s{person}").mkdir(parents=True, exist_ok=True)
            shutil.copy(source / f"s{person}" / f"{image}.pgm", scratch / role / f"s{person}")
    model = facekiln(binary, "train", scratch / "trained", "--out", scratch / "run", *flags)["model_file"]
    search(binary, model, scratch)


def search(binary: Path, model: str, scratch: Path) -> None:
    """Takes the people in others/, enrolled/, known/ and strangers/."""
    facekiln(binary, "enroll", model, scratch / "enrolled", "--gallery", scratch / "gallery")
    for far in (0.01, 0.001):
        facekiln(binary, "calibrate", model, scratch / "others", "--far", far)
        known_faces, strangers = (
            facekiln(binary, "identify", model, scratch / role, "--gallery", scratch / "gallery")
            for role in ("known", "strangers")
        )
        verdicts = Counter(
            {None: "unknown", Path(face["path"]).parent.name: "right"}.get(face["name"], "wrong")
            for face in known_faces
        )
        row = {
            "far": far,
            "threshold": strangers[0]["threshold"],
            **{key: verdicts[key] for key in ("right", "wrong", "unknown")},
        }
        accepted = sum(face["name"] is not None for face in strangers)
        print(json.dumps({**row, "strangers": len(strangers), "accepted": accepted}), flush=True)


def pixel_accuracy(folder: Path, pairs: Path) -> float:
    """The ten-fold protocol on the grey pixels themselves, at the size that the default model takes."""

    def unit(name: str, number: str) -> NDArray[np.float64]:
        image = Image.open(folder / name / f"{name}_{int(number):04}.jpg").convert("L")
        pixels = np.asarray(image.resize(PIXELS, Image.Resampling.BILINEAR), dtype=np.float64).ravel()
        return pixels / np.linalg.norm(pixels)

    lines = [line.split() for line in pairs.read_text().splitlines()[1:]]
    same = np.array([len(line) == 3 for line in lines])
    scores = np.array(
        [unit(*line[:2]) @ unit(line[0] if len(line) == 3 else line[2], line[-1]) for line in lines]
    )
    # Pixels' cosines lie too close together for the protocol's steps, so every score is tried as the threshold.
    right = (scores[None, :] >= np.sort(scores)[:, None]) == same
    folds = np.array_split(np.arange(len(lines)), 10)
    return float(np.mean([right[np.delete(right, fold, 1).sum(1).argmax(), fold].mean() for fold in folds]))


def lfw(binary: Path, source: Path, scratch: Path, flags: list[str]) -> None:
    pairs = source / "pairs.txt"
    facekiln(
        binary,
        "align",
        source / "test",
        "--landmarks",
        source / "test_landmarks.txt",
        "--out",
        scratch / "crops",
    )
    for aligned, photos in ((False, source / "test"), (True, scratch / "crops")):
        train, test = (
            ["--landmarks", source / f"{side}_landmarks.txt"] * aligned for side in ("train", "test")
        )
        run = facekiln(binary, "train", source / "train", "--out", scratch / f"run-{aligned}", *train, *flags)
        page = scratch / f"{aligned}.html"
        scored = facekiln(
            binary, "eval", run["model_file"], source / "test", "--pairs", pairs, "--out", page, *test
        )
        row = {"aligned": aligned, "pixels": pixel_accuracy(photos, pairs)}
        print(json.dumps(row | {key: it for key, it in scored.items() if isinstance(it, float)}), flush=True)
    deal_thirds(scratch / "crops", scratch)
    search(binary, run["model_file"], scratch)


def deal_thirds(source: Path, scratch: Path) -> None:
    """A third of the people each to calibrate on, to enrol with one image, and to keep as strangers."""
    for number, person in enumerate(sorted(source.iterdir())):
        own_role = ("others", "known", "strangers")[number % 3]
        for place, image in enumerate(sorted(person.iterdir())):
            role = "enrolled" if own_role == "known" and place == 0 else own_role
            (scratch / role / person.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(image, scratch / role / person.name)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("binary", type=Path)
    parser.add_argument("set", choices=["orl", "lfw"])
    parser.add_argument("source", type=Path)
    parser.add_argument("--draw", type=int, default=0, help="deals the roles on ORL; 0 goes by number")
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.set == "orl":
            orl(options.binary, options.source, Path(scratch), flags, options.draw)
        else:
            lfw(options.binary, options.source, Path(scratch), flags)


if __name__ == "__main__":
    main()
