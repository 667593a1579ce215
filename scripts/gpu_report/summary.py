"""Tables in Markdown, from the latest of each row that the folder holds."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from statistics import mean, median

from .part import Part, Row
from .speed import KERNELS, SPEED_PARTS, TIMED_MODEL, Job, close_jobs, jobs

UNMEASURED = "unmeasured"


def table(title: str, heads: str, rows: Iterable[Sequence[object]]) -> str:
    columns = heads.split(", ")
    lines = ["| " + " | ".join(map(str, row)) + " |\n" for row in [columns, ["---"] * len(columns), *rows]]
    return f"\n## {title}\n\n" + "".join(lines)


def latest(part: Part, *parts: str) -> list[Row]:
    return list({(row["name"], row.get("optimizer")): row for row in part.saved(*parts)}.values())


def measured(part: Part, *parts: str) -> list[Row]:
    return [row for row in latest(part, *parts) if row["status"] == "ok"]


def figure(value: float | None, form: str) -> str:
    return UNMEASURED if value is None else format(value, form)


def side_by_side(ours: float | None, theirs: float | None, scale: float) -> list[str]:
    ratio = figure(ours / theirs if ours and theirs else None, ".2f")
    return [*(figure(it and it / scale, ",.0f") for it in (ours, theirs)), ratio]


def speeds(part: Part) -> Iterator[list[object]]:
    rows = measured(part, *SPEED_PARTS)
    asked = {job for group in jobs(part, part.options.batch_size) for job in group}
    for job in sorted(asked | set(map(Job.of, rows))):
        ours = next((row for row in rows if Job.of(row) == job and row["setup"] == "facekiln"), {})
        peers = [row for row in rows if Job.of(row) == job and row["setup"] != "facekiln"]
        fastest = max(peers, key=lambda row: row["images_per_second"], default={})
        leanest = min(filter(None, (row["peak_memory_bytes"] for row in peers)), default=None)
        yield [
            job,
            *side_by_side(ours.get("images_per_second"), fastest.get("images_per_second"), 1),
            " ".join(fastest[key] for key in ("setup", "optimizer") if key in fastest),
            " ".join(sorted({row["setup"].split("-")[1] for row in peers})),
            *side_by_side(ours.get("peak_memory_bytes"), leanest, 2**20),
            figure(ours.get("joules_per_image"), ".4f"),
        ]


def accuracies(part: Part, runs: list[Row]) -> Iterator[list[object]]:
    for model in sorted({*part.options.model, *(run["model"] for run in runs)}):
        bf16, f32 = (
            [run["accuracy"] for run in runs if run["name"].startswith(f"accuracy-{model}-{precision}-")]
            for precision in ("bf16", "f32")
        )
        verdict = UNMEASURED
        if bf16 and len(f32) > 1:
            # The rounding keeps a mean of equal figures equal to them.
            middle, low, high = (round(it, 9) for it in (mean(bf16), min(f32), max(f32)))
            verdict = "below" if middle < low else "above" if middle > high else "within"
        yield [model, *(" ".join(f"{it:.4f}" for it in each) or UNMEASURED for each in (bf16, f32)), verdict]


def summary(part: Part) -> str:
    counts = {
        name: Counter(row["status"] for row in latest(part, name))
        for name in ("conformance", "validate", "nccl", "sanitizer")
    }
    checks = ([name, count["ok"], count["failed"], count["skipped"]] for name, count in counts.items())
    runs = measured(part, "training")
    seconds = [run["wall_seconds"] for run in runs if run["name"].startswith("timed-")]
    steps = next((run["steps"] for run in runs if run["name"].startswith("timed-")), UNMEASURED)
    timed = [steps, figure(median(seconds) if seconds else None, ".2f"), " ".join(map(str, seconds))]
    forced = {(Job.of(row), row["setup"]): row["images_per_second"] for row in measured(part, "families")}
    by_family = (
        [job, *(figure(forced.get((job, family)), ",.0f") for family in KERNELS)]
        for job in sorted({*close_jobs(part), *(job for job, _ in forced)})
    )
    at_scale = {row["name"]: row["images_per_second"] for row in measured(part, "scale")}
    return "".join(
        [
            f"# facekiln on {part.device}\n",
            table("Checks", "Part, Passed, Failed, Skipped", checks),
            table(
                "Against PyTorch's fastest and leanest setups",
                "Job, Images/s, PyTorch, Ratio, Fastest, Setups measured, MiB, PyTorch, Ratio, Joules an image",
                speeds(part),
            ),
            table(f"{TIMED_MODEL} from start to finish", "Steps, Median seconds, Each run", [timed]),
            table(
                "Accuracy by seed",
                "Model, bf16, f32, bf16's mean against f32's range",
                accuracies(part, runs),
            ),
            table(
                "lmrn at batch 512, from a pack",
                "Images a second with 79077 classes streamed, With 40 classes resident, Ratio",
                [side_by_side(at_scale.get("streamed"), at_scale.get("resident"), 1)],
            ),
            table("Images a second by family of kernels", ", ".join(["Job", *KERNELS]), by_family),
        ]
    )


def convolution_tables(part: Part) -> str:
    """Worst first: by the time that a step loses on all layers of that shape."""

    def cells(row: Row) -> list[object]:
        shape = "{input} to {filters}, {size}x{size} by {stride}".format_map(row)
        times = (f"{row[key] * 1e3:.1f}" for key in ("ms", "peer_ms", "lost_ms"))
        return [row["layers"][0], len(row["layers"]), shape, row["pass"], *times, f"{row['ratio']:.2f}"]

    peer = "PyTorch" if part.device == "cpu" else "cuDNN"
    return "".join(
        table(
            f"Convolutions of {Job.of(row)}",
            f"First layer, Layers, Shape, Pass, µs, {peer} µs, Lost µs a step, Speed ratio",
            map(cells, sorted(row["convolutions"], key=lambda it: -it["lost_ms"])),
        )
        for row in latest(part, "layers")
        if row.get("convolutions")
    )
