"""Times facekiln's training step or its inference in PyTorch, and prints a JSON line a row.

The keys are those of `facekiln profile`. The batch is on the device and is not augmented. A training step has
dropout and the joint loss, and gets one row with PyTorch's fused Adam and one with improved Adam.
"""

import argparse
import gc
import json
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import torch
from improved_adam import ImprovedAdam
from losses import JointLoss
from networks import MODELS, Architecture, FaceNetwork, Shape, shape
from timing import Work, add_device_flag, device_name, measure, peak_memory
from torch import Tensor, nn
from torch._inductor import config as inductor_config
from torch.nn.functional import dropout
from torch.nn.utils.fusion import fuse_conv_bn_eval

# The compiled step is captured whole, optimizer included, in place of the compiler's own graphs.
COMPILER_MODES = {"compiled": "default", "autotuned": "max-autotune-no-cudagraphs"}
SETUPS = [
    f"{precision}-{way}" for precision in ("f32", "bf16") for way in ("eager", "graph", *COMPILER_MODES)
]
LAYOUTS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}
RATE = 2e-5
DROPOUT = 0.5

Row = dict[str, Any]


class Bench:
    """A network and a batch, in one setup."""

    def __init__(self, network: FaceNetwork, images: Tensor, setup: str, layout: str | None) -> None:
        precision, way = setup.split("-")
        self.device, self.bf16, self.mode = images.device, precision == "bf16", COMPILER_MODES.get(way)
        self.graphs = self.device.type == "cuda" and way != "eager"
        self.layout = LAYOUTS[layout or ("channels-last" if self.bf16 else "contiguous")]
        self.images = images.to(memory_format=self.layout)
        self.network = network.to(self.device).to(memory_format=self.layout)
        self.total = images.new_zeros(())

    def compiled(self, function: Callable[[], Any]) -> Callable[[], Any]:
        return torch.compile(function, dynamic=False, mode=self.mode) if self.mode else function

    def time_whole(self, step: Work) -> Row:
        memory = peak_memory(step, self.device)
        times = measure({"step": step}, self.device, graphs=self.graphs)
        speed = len(self.images) * 1e3 / times["step_ms"]
        return times | {"images_per_second": speed, "peak_memory_bytes": memory}

    def fused_adam(self) -> Work:
        return torch.optim.Adam(self.network.parameters(), RATE, fused=True, capturable=self.graphs).step

    def improved_adam(self) -> Work:
        optimizer = ImprovedAdam(self.network.parameters())
        return self.compiled(lambda: optimizer.step(RATE))

    def training(self, brief: bool) -> Iterator[Row]:
        classes, width = self.network.classifier().get_parameter("weight").shape
        loss = JointLoss(classes, width).to(self.device)
        labels = torch.arange(len(self.images), device=self.device) // 2 % classes

        @self.compiled
        def take_loss() -> Tensor:
            with torch.autocast(self.device.type, torch.bfloat16, self.bf16, cache_enabled=False):
                embedding = self.network.embed(self.images)
                logits = self.network.classifier()(dropout(embedding, DROPOUT))
            terms: Tensor = loss(embedding.float(), logits.float(), labels)
            return terms[0]

        def forward() -> None:
            self.network.zero_grad()
            self.total = take_loss()

        def backward() -> None:
            torch.autograd.backward(self.total)
            self.total = self.total.detach()

        def time_with(update: Work) -> Row:
            passes: dict[str, Work] = {"forward": forward, "backward": backward, "update": update}
            row = self.time_whole(lambda: [work() for work in passes.values()])
            if not brief:
                row |= measure(passes, self.device, graphs=self.graphs, patience=0.2)
            if not self.total.isfinite():
                raise SystemExit("the loss is not finite, so the times are void")
            return row

        optimizers = [("fused-adam", self.fused_adam), ("improved-adam", self.improved_adam)]
        for name, optimizer in optimizers[: 1 if brief else None]:
            yield {"optimizer": name} | time_with(optimizer())
            # The last optimizer's state must not count in the next one's memory.
            gc.collect()

    def inference(self) -> Iterator[Row]:
        """Batch norm is folded and the weights are rounded once, which is faster than autocast."""
        dtype = torch.bfloat16 if self.bf16 else torch.float32
        fold_norms(self.network.eval())
        self.network = self.network.requires_grad_(False).to(dtype).to(memory_format=self.layout)
        self.images = self.images.to(dtype)
        # Lets the compiler pack the weights for oneDNN once, and fuse what follows each convolution.
        inductor_config.freezing = self.device.type == "cpu"
        yield self.time_whole(
            self.compiled(lambda: self.network.classifier()(self.network.embed(self.images)))
        )


def fold_norms(network: nn.Module) -> None:
    for parent in list(network.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())


def batch_sizes(text: str) -> list[int]:
    sizes = [int(size) for size in text.split(",")]
    if min(sizes) < 1:
        raise argparse.ArgumentTypeError("a batch holds at least one image")
    return sizes


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default=MODELS[0])
    parser.add_argument("--levels", type=int, choices=range(1, 5), default=3)
    parser.add_argument("--input", type=shape, metavar="HxWxC", help="default: the model's own")
    parser.add_argument("--classes", type=int, default=40)
    parser.add_argument("--batch-size", type=batch_sizes, default=[10, 20, 40], metavar="N,...")
    parser.add_argument("--inference", action="store_true", help="time inference, not training")
    parser.add_argument("--brief", action="store_true", help="time only the whole step, with fused Adam")
    parser.add_argument("--layout", choices=LAYOUTS, help="default: channels-last in bf16 only")
    add_device_flag(parser)
    parser.add_argument(
        "--setup",
        type=lambda text: text.split(","),
        metavar="SETUP,...",
        help=f"any of {', '.join(SETUPS)}. bf16 is autocast with channels last, f32 leaves cuDNN its TF32, "
        "autotuned is max-autotune, and on a GPU all but eager are replayed as a graph. "
        "Default: bf16-graph on a GPU, else f32-eager",
    )
    arguments = parser.parse_args()
    on_cpu = arguments.device.type == "cpu"
    arguments.setup = arguments.setup or ["f32-eager" if on_cpu else "bf16-graph"]
    for setup in arguments.setup:
        if setup not in SETUPS:
            parser.error(f"a setup is one of {', '.join(SETUPS)}, not {setup!r}")
        if on_cpu and setup.endswith("graph"):
            parser.error(f"{setup} needs a GPU")
    return arguments


def print_rows(arguments: argparse.Namespace, setup: str, batch: int) -> None:
    side = 64 if arguments.model.startswith("resnet") else 128
    image = arguments.input or Shape(side, side, 1)
    torch.manual_seed(0)
    bench = Bench(
        Architecture(arguments.model, arguments.levels, image).network(arguments.classes),
        torch.rand(batch, image.channels, image.height, image.width, device=arguments.device),
        setup,
        arguments.layout,
    )
    job = {"device": device_name(arguments.device), "precision": setup.split("-")[0], "setup": setup}
    job |= {"model": arguments.model, "inference": arguments.inference, "torch": torch.__version__}
    for row in bench.inference() if arguments.inference else bench.training(arguments.brief):
        print(json.dumps(job | {"batch_size": batch} | row), flush=True)


def main() -> None:
    arguments = parse_arguments()
    torch.set_grad_enabled(not arguments.inference)
    for setup in arguments.setup:
        for batch in arguments.batch_size:
            print_rows(arguments, setup, batch)
            torch.compiler.reset()
            gc.collect()


if __name__ == "__main__":
    main()
