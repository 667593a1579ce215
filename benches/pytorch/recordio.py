"""Writes generated faces as MXNet's RecordIO. The other benchmarks use its writer and its reader.

    recordio.py FOLDER PEOPLE IMAGES_EACH

Each image is a 32x32 PGM of its person's pattern under noise.
"""

import mmap
import struct
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

SIDE = 32
MAGIC = struct.pack("<I", 0xCED7230A)
HEADER = struct.Struct("<IfQQ")


def faces(people: int, images_each: int) -> Iterator[tuple[int, bytes]]:
    random = np.random.default_rng(0)
    for person in range(people):
        pattern = random.integers(0, 224, (4, 4), np.uint8).repeat(SIDE // 4, 0).repeat(SIDE // 4, 1)
        for image in pattern + random.integers(0, 32, (images_each, SIDE, SIDE), np.uint8):
            yield person, f"P5 {SIDE} {SIDE} 255\n".encode() + image.tobytes()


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


if __name__ == "__main__":
    write_records(Path(sys.argv[1]), faces(int(sys.argv[2]), int(sys.argv[3])))
