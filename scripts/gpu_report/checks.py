"""The parts that check results."""

import os
import re
import shutil
import sys
from pathlib import Path

from .part import Finished, Part, Row

SANITIZERS = ["memcheck", "racecheck", "initcheck", "synccheck"]
FAMILIES = (
    "conv stem chain linear norm max-pool average-pool add-relu dropout augment head loss optimizer step"
)
# So that one slow or hung command leaves time for the others.
SANITIZER_SECONDS = 60
CONFORMANCE_SECONDS = 30


def conformance(part: Part) -> None:
    folder = part.options.conformance
    if folder is None:
        return part.skip("no --conformance folder was given")
    cases = sorted(path.stem for path in (folder / "cases").glob("*.json"))
    if not cases:
        part.save("cases", {"status": "failed", "reason": f"{folder} has no cases/*.json"})
    for case in cases:
        command = [sys.executable, folder / "run.py", "libcuda.so.1", "--only", case]
        part.save(case, part.run(case, command, CONFORMANCE_SECONDS).verdict())


def findings(finished: Finished) -> Row:
    """What a run of `validate` found. A fault counts even if the time ran out after it."""
    failures = re.findall(r"^FAIL +(.*)$", finished.stderr, re.MULTILINE)
    passed = len(re.findall(r"^ok ", finished.stderr, re.MULTILINE))
    row = finished.verdict() | {"passed": passed, "failed": len(failures), "failures": failures}
    # The sanitizer writes to standard output: a banner, any faults, and a summary.
    faults = re.findall(r"^=+ (?!COMPUTE-SANITIZER|\w+ SUMMARY)(\S.*)$", finished.stdout, re.MULTILINE)
    if faults:
        row["sanitizer"] = faults[:5]
    return row | {"status": "failed"} if failures or faults else row


def validate(part: Part) -> None:
    for precision in part.precisions:
        finished = part.run(precision, part.facekiln("validate", "--precision", precision))
        part.save(precision, findings(finished))


def sanitizer(part: Part) -> None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    program = shutil.which("compute-sanitizer") or shutil.which(toolkit / "bin" / "compute-sanitizer")
    if program is None:
        return part.skip(f"compute-sanitizer is neither on PATH nor in {toolkit}/bin")
    for tool in SANITIZERS:
        for family in FAMILIES.split():
            name = f"{tool}-{family}"
            checks = part.facekiln("validate", "--only", f"/{family}/")
            finished = part.run(
                name, [program, "--tool", tool, "--error-exitcode", 99, *checks], SANITIZER_SECONDS
            )
            part.save(name, findings(finished))
