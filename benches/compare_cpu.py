"""Times facekiln and PyTorch's four set-ups in turn on this machine's CPU, and prints a table of the ratios.

Each measurement has a process of its own. docs/cpu.md gives the method.
"""

import argparse
import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from subprocess import PIPE, Popen
from tempfile import TemporaryFile

PEER = Path(__file__).parent / "pytorch" / "profile_step.py"
SETUPS = ["f32-eager", "f32-compiled", "bf16-eager", "bf16-compiled"]
# Each library has a switch of its own.
AVX2_ONLY = {
    "FACEKILN_VECTORS": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    # PyTorch would take code that it generated for wider vectors from its usual cache, and crash.
    "TORCHINDUCTOR_CACHE_DIR": str(Path(__file__).parents[1] / "target" / "inductor-avx2"),
}
MEMORY_BATCH = 128
SCALING_ROUNDS = 5


@dataclass(frozen=True)
class Case:
    model: str
    batch: int
    inference: bool = False
    input: str | None = None
    avx2: bool = False

    def name(self) -> str:
        notes = [self.input, "avx2" if self.avx2 else None]
        work = "infer" if self.inference else "train"
        return "/".join([self.model, work, str(self.batch), *filter(None, notes)])

    def flags(self) -> list[str]:
        flags = ["--device", "cpu", "--model", self.model, "--batch-size", str(self.batch)]
        return flags + ["--inference"] * self.inference + (["--input", self.input] if self.input else [])


MODELS = ["resnet18-new", "lmrn"]
CASES = [
    *(Case(model, batch) for model in MODELS for batch in (10, 20, 40, MEMORY_BATCH)),
    *(Case(model, batch, inference=True) for model in MODELS for batch in (1, 64)),
    Case("resnet18", 20),
    Case("lightcnn29", 20),
    *(Case(model, 13, input="112x112x3") for model in MODELS),
    *(Case(model, 20, avx2=True) for model in MODELS),
]
SCALED = [case for model in MODELS for case in (Case(model, 20), Case(model, 64, inference=True))]


@dataclass(frozen=True)
class Result:
    speed: float
    # The process's peak, and the part of it that came after the imports.
    memory: int
    job_memory: int


def run(command: list[str], case: Case) -> tuple[str, int]:
    """Returns what the command printed, and the most memory that its process held."""
    environment = os.environ | (AVX2_ONLY if case.avx2 else {})
    with (
        TemporaryFile("w+") as errors,
        Popen(command + case.flags(), stdout=PIPE, stderr=errors, text=True, env=environment) as child,
    ):
        printed = child.stdout.read() if child.stdout else ""
        _, status, usage = os.wait4(child.pid, 0)
        if status != 0:
            errors.seek(0)
            raise SystemExit(f"{' '.join(command + case.flags())} failed:\n{errors.read()}")
    return printed, usage.ru_maxrss * 1024


def engine(program: str, case: Case, *flags: str) -> Result:
    optimizer = [] if case.inference else ["--optimizer", "improved-adam"]
    printed, memory = run([program, "profile", "--json", *optimizer, *flags], case)
    return Result(json.loads(printed)[0]["images_per_second"], memory, memory)


def peer(setup: str, case: Case) -> Result:
    """The better of the two layouts in eager f32. The other set-ups take channels last."""
    layouts = ["channels-last", "contiguous"] if setup == "f32-eager" else ["channels-last"]
    commands = [[sys.executable, str(PEER), "--brief", "--setup", setup, "--layout", it] for it in layouts]
    runs = [run(command, case) for command in commands]
    rows = [json.loads(printed) for printed, _ in runs]
    return Result(
        max(row["images_per_second"] for row in rows),
        min(memory for _, memory in runs),
        min(row["peak_memory_bytes"] for row in rows),
    )


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_header(*names: str) -> None:
    print()
    print_row(*names)
    print("|---" * len(names) + "|")


def compare(program: str, cases: list[Case]) -> None:
    print_header("Images a second", "facekiln", *SETUPS, "× best f32", "× best bf16")
    memories = []
    for case in cases:
        # AVX2 has no bf16 products, and PyTorch's emulation of them is ten times slower than its f32.
        setups = SETUPS[:2] if case.avx2 else SETUPS
        own, others = engine(program, case), [peer(setup, case) for setup in setups]
        by_precision = [others[:2], others[2:]]
        ratios = [f"{own.speed / max(it.speed for it in pair):.2f}" if pair else "-" for pair in by_precision]
        speeds = [f"{it.speed:.1f}" for it in [own, *others]] + ["-"] * (len(SETUPS) - len(setups))
        print_row(case.name(), *speeds, *ratios)
        if case.batch == MEMORY_BATCH:
            least = [min(it.memory for it in pair) for pair in by_precision]
            memories.append((case, own.memory, [*least, min(it.job_memory for it in by_precision[0])]))
    if memories:
        print_header("Peak MiB (facekiln's share)", "facekiln", "f32", "bf16", "f32 less its imports")
    for case, held, least in memories:
        print_row(
            case.name(), f"{held / 2**20:.0f}", *(f"{it / 2**20:.0f} ({held / it:.2f})" for it in least)
        )


def scale(program: str, cases: list[Case]) -> None:
    print_header("Images a second", "1 thread", "2 threads", "ratio")
    for case in cases:
        rounds = [
            [engine(program, case, "--threads", it).speed for it in "12"] for _ in range(SCALING_ROUNDS)
        ]
        one, two = (median(speeds) for speeds in zip(*rounds, strict=True))
        print_row(case.name(), f"{one:.1f}", f"{two:.1f}", f"{two / one:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the facekiln to time")
    parser.add_argument(
        "--only", default="", help="time the cases whose names contain this, such as lmrn/train"
    )
    arguments = parser.parse_args()
    cases = [case for case in CASES if arguments.only in case.name()]
    if not cases:
        parser.error(f"no case has {arguments.only!r} in its name: {', '.join(it.name() for it in CASES)}")
    compare(arguments.program, cases)
    scaled = [case for case in cases if case in SCALED]
    if scaled:
        scale(arguments.program, scaled)


if __name__ == "__main__":
    main()
