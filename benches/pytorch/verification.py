"""Checks `facekiln eval` against NumPy and scikit-learn, on a list of pairs and on pickles of them.

Only the raw embeddings come from facekiln. The images must be ones that the model takes unscaled.
"""

import argparse
import json
import pickle
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from scipy.optimize import brentq
from sklearn.metrics import roc_auc_score, roc_curve
from sklearn.model_selection import KFold
from sklearn.preprocessing import normalize

# No multiple of ten, so that the folds differ in size.
PAIRS = 2307
TOLERANCE = 1e-9


def figures(distances: np.ndarray, same: np.ndarray) -> dict[str, Any]:
    thresholds = np.arange(0, 4, 0.01)
    right = np.less(distances[None, :], thresholds[:, None]) == same
    folds = [right[right[:, rest].mean(1).argmax(), own].mean() for rest, own in KFold(10).split(same)]
    false_rates, true_rates, _ = roc_curve(same, -distances, drop_intermediate=False)
    # The curve has upright pieces, so it is followed by position and not by false rate.
    positions = np.arange(len(false_rates))
    crossing = brentq(lambda at: np.interp(at, positions, false_rates + true_rates - 1), 0, positions[-1])
    return {
        "accuracy": np.mean(folds),
        "deviation": np.std(folds),
        "folds": folds,
        "eer": np.interp(crossing, positions, false_rates),
        "auc": roc_auc_score(same, -distances),
        "true_accepts": [true_rates[false_rates <= far].max() for far in (0.1, 0.01, 0.001)] + [np.nan],
    }


def check(program: str, model: str, data: Path, scratch: Path) -> None:
    def facekiln(command: str, *arguments: object) -> dict[str, Any]:
        line = [program, command, model, *map(str, arguments), "--device", "cpu", "--json"]
        return json.loads(subprocess.run(line, check=True, stdout=subprocess.PIPE).stdout)

    def embed(folder: Path) -> np.ndarray:
        facekiln("embed", folder, "--raw", "--out", scratch / "rows.npy")
        return np.load(scratch / "rows.npy")

    names = sorted(str(path.relative_to(data)) for path in data.glob("*/*"))
    for name in names:
        mirrored = (scratch / "mirrored" / name).with_suffix(".png")
        mirrored.parent.mkdir(parents=True, exist_ok=True)
        ImageOps.mirror(Image.open(data / name)).save(mirrored)
    rows = normalize((embed(data) + embed(scratch / "mirrored")).astype(np.float64))

    random = np.random.default_rng(0)
    people = np.array([Path(name).parent.name for name in names])
    same = random.random(PAIRS) < 0.5
    firsts = random.integers(len(names), size=PAIRS)
    seconds = [
        random.choice(np.flatnonzero(((people == people[first]) == match) & (np.arange(len(names)) != first)))
        for first, match in zip(firsts, same, strict=True)
    ]
    pairs = np.stack([firsts, seconds], axis=1)
    expected = figures(np.square(rows[firsts] - rows[seconds]).sum(1), same)
    assert 0.55 < expected["accuracy"] < 0.99, f"{expected['accuracy']} would test little"

    lines = (f"{names[a]} {names[b]} {int(match)}\n" for (a, b), match in zip(pairs, same, strict=True))
    (scratch / "pairs.txt").write_text("".join(lines))
    results = {"list": facekiln("eval", data, "--pairs", scratch / "pairs.txt", "--out", scratch / "a.html")}
    files = [(data / name).read_bytes() for name in names]
    arrays = [np.frombuffer(file, np.uint8).copy() for file in files]
    kinds: list[tuple[str, Any, Any]] = [("bytes", files, same.tolist()), ("arrays", arrays, same)]
    for protocol in range(2, 6):
        for kind, images, verdicts in kinds:
            packed = ([images[at] for at in pairs.flat], verdicts)
            (scratch / "pairs.bin").write_bytes(pickle.dumps(packed, protocol))
            results[f"{kind} {protocol}"] = facekiln(
                "eval", scratch / "pairs.bin", "--out", scratch / "a.html"
            )

    for source, result in results.items():
        result["true_accepts"] = [entry["tar"] for entry in result["true_accepts"]]
        for key, value in expected.items():
            found = np.array(result[key], dtype=float)
            np.testing.assert_allclose(found, value, rtol=0, atol=TOLERANCE, err_msg=f"{source}: {key}")
    print({key: round(float(expected[key]), 6) for key in ("accuracy", "deviation", "eer", "auc")})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        check(arguments.program, arguments.model, arguments.data, Path(scratch))


if __name__ == "__main__":
    main()
