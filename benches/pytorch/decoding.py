"""Compares the pixels that facekiln gives a network with Pillow's.

    decoding.py target/release/facekiln [FOLDER...]

It checks every kind of file that Pillow can write of the seven formats, and the JPEGs and PNGs below each FOLDER.
"""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

SIDE = 32
# The border around a sample of the contact sheet.
GAP = 2
KINDS: list[tuple[str, str, dict[str, Any]]] = [
    ("jpg", "L RGB CMYK", {}),
    ("progressive.jpg", "L RGB CMYK", {"progressive": True}),
    ("444.jpg", "RGB", {"subsampling": 0, "restart_marker_blocks": 1}),
    ("restarts.jpg", "RGB", {"progressive": True, "restart_marker_blocks": 1}),
    ("png", "1 L LA I;16 P RGB RGBA", {}),
    ("pnm", "1 L I;16 RGB", {}),
    ("gif", "L P", {}),
    ("bmp", "1 L P RGB RGBA", {}),
    ("tif", "1 L LA I;16 I;16B P PA RGB RGBA CMYK", {}),
    ("lzw.tif", "1 L LA P RGB CMYK", {"compression": "tiff_lzw"}),
    ("deflate.tif", "LA P RGB", {"compression": "tiff_adobe_deflate"}),
    ("packbits.tif", "LA P RGB", {"compression": "packbits"}),
    ("jpeg.tif", "L RGB", {"compression": "jpeg"}),
    ("fax.tif", "1", {"compression": "group4"}),
    ("webp", "RGB RGBA", {}),
    ("lossless.webp", "RGB RGBA", {"lossless": True}),
]


def written(folder: Path) -> Iterator[Path]:
    y, x = np.mgrid[:SIDE, :SIDE]
    picture = Image.fromarray(np.stack([x * 8, y * 8, x * y // 4, 255 - x], axis=-1).astype(np.uint8))
    for ending, modes, options in KINDS:
        for mode in modes.split():
            if mode.startswith("I"):
                levels = ((x + SIDE * y) * 64).astype(">u2" if mode.endswith("B") else "<u2")
                image = Image.frombytes(mode, (SIDE, SIDE), levels.tobytes())
            else:
                image = (picture if "A" in mode and "P" not in mode else picture.convert("RGB")).convert(mode)
            image.save(path := folder / f"{mode}.{ending}", **options)
            yield path
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        for ending, mode in [("jpg", "RGB"), ("png", "RGB"), ("webp", "RGB"), ("tif", "RGB"), ("p.tif", "P")]:
            picture.convert("RGB").convert(mode).save(
                path := folder / f"turned{orientation}.{ending}", exif=exif
            )
            yield path


def by_pillow(path: Path, channels: int) -> np.ndarray:
    image = ImageOps.exif_transpose(Image.open(path))
    if image.mode.startswith("I"):
        # Pillow clips 16 bits of grey to 8, where it scales those of colour.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    image = image.convert("RGBA").convert("L" if channels == 1 else "RGB")
    return np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR).convert("RGB"), dtype=int)


def by_facekiln(binary: str, path: Path, channels: int, scratch: Path) -> np.ndarray:
    listed, sheet = scratch / "list.txt", scratch / "sheet.png"
    listed.write_text(f"{path.resolve()}\tone\n")
    sheet.unlink(missing_ok=True)
    flags = ["--input", f"{SIDE}x{SIDE}x{channels}", "--augment", "none", "--sheet", str(sheet)]
    report = subprocess.check_output([binary, "inspect", str(listed), *flags], text=True)
    assert sheet.exists(), report
    return np.asarray(Image.open(sheet), dtype=int)[GAP : GAP + SIDE, GAP : GAP + SIDE]


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    binary, *folders = sys.argv[1:]
    given = [
        path
        for folder in folders
        for path in sorted(Path(folder).rglob("*"))
        if path.suffix in (".jpg", ".png")
    ]
    assert given or not folders, f"no images below {folders}"
    with tempfile.TemporaryDirectory() as scratch:
        errors = {
            (path.name, channels): abs(
                by_facekiln(binary, path, channels, Path(scratch)) - by_pillow(path, channels)
            ).max()
            for path in [*written(Path(scratch)), *given]
            for channels in (1, 3)
        }
    # The two round differently in cutting 16 bits to 8, in the weights of grey and in resizing.
    wrong = {case: int(error) for case, error in errors.items() if error > 1}
    assert not wrong, wrong
    print(
        f"{len(errors) // 2} files, {len(given)} of them given, agree with Pillow to {max(errors.values())} of 255"
    )


if __name__ == "__main__":
    main()
