"""MXNet's RecordIO, for the benchmarks: a writer, and a PyTorch-style set that reads it."""

import io
import mmap
import struct
from collections.abc import Callable, Iterable
from pathlib import Path

from PIL import Image

MAGIC = struct.pack("<I", 0xCED7230A)
HEADER = struct.Struct("<IfQQ")


def write_records(folder: Path, images: Iterable[tuple[int, bytes]]) -> None:
    """The flat layout. A record is never cut, which only a reader that searches for the magic needs."""
    with (folder / "train.rec").open("wb") as records, (folder / "train.idx").open("w") as index:
        for key, (person, image) in enumerate(images):
            index.write(f"{key}\t{records.tell()}\n")
            payload = HEADER.pack(0, person, key, 0) + image
            records.write(MAGIC + struct.pack("<I", len(payload)) + payload + bytes(-len(payload) % 4))


class Records:
    """What `write_records` wrote, with each image passed through `prepare`."""

    def __init__(self, folder: Path, prepare: Callable[[bytes], object]) -> None:
        self.offsets = [int(line.split()[1]) for line in (folder / "train.idx").read_text().splitlines()]
        with (folder / "train.rec").open("rb") as records:
            self.bytes = mmap.mmap(records.fileno(), 0, prot=mmap.PROT_READ)
        self.prepare = prepare

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, index: int) -> tuple[object, int]:
        start = self.offsets[index] + 8
        (length,) = struct.unpack_from("<I", self.bytes, start - 4)
        label = HEADER.unpack_from(self.bytes, start)[1]
        return self.prepare(self.bytes[start + HEADER.size : start + length]), int(label)


def open_image(encoded: bytes) -> Image.Image:
    return Image.open(io.BytesIO(encoded))
