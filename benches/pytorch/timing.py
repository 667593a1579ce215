"""Timing work on a device in the way that `facekiln profile` does."""

import argparse
import resource
import statistics
import time
from collections.abc import Callable
from itertools import pairwise

import torch

Work = Callable[[], object]

# Each stage goes on until it has reached both its rounds and its seconds.
WARM_UP = (1, 0.25)
MEASUREMENT = (3, 0.75)
# The first turn of a round starts on an idle GPU, and is not counted.
TURNS = 3


def resident_peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


# PyTorch's own code does not count as a job's memory.
IMPORTED_BYTES = resident_peak()


def open_device(text: str) -> torch.device:
    """Makes it the current device, with cuDNN's autotuning on."""
    gpus = torch.cuda.device_count()
    named = {"auto": "cuda:0" if gpus else "cpu", "cuda": "cuda:0"}.get(text, text)
    if named not in ["cpu", *(f"cuda:{ordinal}" for ordinal in range(gpus))]:
        raise argparse.ArgumentTypeError(f"there is no device {text}: PyTorch finds {gpus} GPUs")
    device = torch.device(named)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
        # The default stream cannot be captured, and each further stream would hold cuBLAS workspaces.
        torch.cuda.set_stream(torch.cuda.Stream())
    return device


def add_device_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=open_device, default="auto", help="auto, cpu, cuda or cuda:N")


def device_name(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "cpu"


def peak_memory(work: Work, device: torch.device) -> int:
    """The most bytes that tensors and workspaces hold, once cuDNN's and the compiler's trials are over.

    On the CPU it is how far the process has ever grown, which is right only for its first job.
    """
    work()
    work()
    if device.type != "cuda":
        return resident_peak() - IMPORTED_BYTES
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.max_memory_allocated()


def capture(works: list[Work]) -> list[Work]:
    """Records works that always run in this order as CUDA graphs, and returns their replays."""
    # Compiling and cuDNN's choice of kernels have to be over before the capture.
    for work in works * 3:
        work()
    pool, graphs = torch.cuda.graph_pool_handle(), [torch.cuda.CUDAGraph() for _ in works]
    for graph, work in zip(graphs, works, strict=True):
        with torch.cuda.graph(graph, pool=pool, stream=torch.cuda.current_stream()):
            work()
    return [graph.replay for graph in graphs]


def milliseconds(works: list[Work], device: torch.device) -> list[float]:
    """Runs the works back to back, and returns the time that the device spent on each."""
    if device.type != "cuda":
        times = [time.perf_counter()]
        for work in works:
            work()
            times.append(time.perf_counter())
        return [(end - start) * 1e3 for start, end in pairwise(times)]
    events = [torch.cuda.Event(enable_timing=True) for _ in range(len(works) + 1)]
    events[0].record()
    for work, event in zip(works, events[1:], strict=True):
        work()
        event.record()
    events[-1].synchronize()
    return [start.elapsed_time(end) for start, end in pairwise(events)]


def measure(
    works: dict[str, Work], device: torch.device, *, graphs: bool, patience: float = 1.0
) -> dict[str, float]:
    """Each work's median as NAME_ms, and the distance between its quartiles as NAME_spread_ms."""
    turn = capture(list(works.values())) if graphs else list(works.values())
    turns, skipped = (TURNS, 1) if device.type == "cuda" else (1, 0)
    for rounds, seconds in (WARM_UP, MEASUREMENT):
        started = time.perf_counter()
        times: list[float] = []
        while rounds > 0 or time.perf_counter() - started < seconds * patience:
            times += milliseconds(turn * turns, device)[skipped * len(turn) :]
            rounds -= 1
    figures: dict[str, float] = {}
    for column, name in enumerate(works):
        low, median, high = statistics.quantiles(times[column :: len(turn)], method="inclusive")
        figures |= {f"{name}_ms": median, f"{name}_spread_ms": high - low}
    return figures
