"""facekiln's networks in PyTorch, with the same state_dict keys."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, max_pool2d
from torchvision.models.resnet import BasicBlock, ResNet

MODELS = ("resnet18-new", "resnet18", "lmrn", "lightcnn29", "lightcnn29v2", "lightcnn9")


class Shape(NamedTuple):
    height: int
    width: int
    channels: int


def shape(text: str) -> Shape:
    """Reads HxWxC."""
    height, width, channels = map(int, text.split("x"))
    return Shape(height, width, channels)


class FaceNetwork(nn.Module):
    """A network in two parts. Dropout goes between them, and is left to the caller."""

    def embed(self, images: Tensor) -> Tensor:
        raise NotImplementedError

    def classifier(self) -> nn.Module:
        raise NotImplementedError


class ResNet18(FaceNetwork, ResNet):
    """torchvision's own ResNet, with another first convolution."""

    def __init__(self, channels: int, classes: int, *, fine_stem: bool) -> None:
        super().__init__(BasicBlock, [2, 2, 2, 2], num_classes=classes)
        size, stride = (3, 1) if fine_stem else (7, 2)
        self.conv1 = nn.Conv2d(channels, 64, size, stride, padding=size // 2, bias=False)

    def embed(self, images: Tensor) -> Tensor:
        x = images
        for name in ("conv1", "bn1", "relu", "maxpool", "layer1", "layer2", "layer3", "layer4", "avgpool"):
            x = getattr(self, name)(x)
        return x.flatten(1)

    def classifier(self) -> nn.Module:
        return self.get_submodule("fc")


class Mfm(nn.Module):
    """A layer, then the larger of each channel in its first half and its partner in the second."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.filter = layer

    def forward(self, x: Tensor) -> Tensor:
        return torch.maximum(*self.filter(x).chunk(2, dim=1))


def conv_mfm(inputs: int, outputs: int, size: int) -> Mfm:
    return Mfm(nn.Conv2d(inputs, 2 * outputs, size, padding=size // 2))


def projection(inputs: int, outputs: int, stride: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 1, stride, bias=False)


def flattened(image: Shape) -> int:
    """The size of a LightCNN's last map."""
    return (image.height // 16) * (image.width // 16) * 128


class Block(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv1 = conv_mfm(channels, channels, 3)
        self.conv2 = conv_mfm(channels, channels, 3)

    def forward(self, x: Tensor) -> Tensor:
        return torch.add(self.conv2(self.conv1(x)), x)


class Group(nn.Sequential):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv_a = conv_mfm(inputs, inputs, 1)
        self.conv = conv_mfm(inputs, outputs, 3)


class LightCnn(FaceNetwork):
    """LightCNN-29 at one level, and L-MRN at two to four."""

    WIDTHS = (48, 96, 192, 128, 128)
    EMBEDDING = 256

    def __init__(self, image: Shape, classes: int, levels: int) -> None:
        super().__init__()
        self.levels = levels
        self.conv1 = conv_mfm(image.channels, self.WIDTHS[0], 5)
        for number in range(1, 5):
            inputs, outputs = self.WIDTHS[number - 1 : number + 1]
            self.add_module(f"block{number}", nn.Sequential(*(Block(inputs) for _ in range(number))))
            self.add_module(f"group{number}", Group(inputs, outputs))
        if levels >= 2:
            self.root = projection(self.WIDTHS[0], self.WIDTHS[-1], 8)
        if levels >= 3:
            self.stage = nn.ModuleList(projection(self.WIDTHS[i], self.WIDTHS[i + 1], 2) for i in range(3))
        if levels >= 4:
            self.skip = nn.ModuleList(projection(width, width, 1) for width in self.WIDTHS[:4])
        features = flattened(image)
        self.fc: nn.Module = Mfm(nn.Linear(features, 2 * self.EMBEDDING))
        self.fc2 = nn.Linear(self.EMBEDDING, classes)

    def pool(self, x: Tensor) -> Tensor:
        return max_pool2d(x, 2)

    def embed(self, images: Tensor) -> Tensor:
        x = first = self.pool(self.conv1(images))
        for stage, numbers in enumerate([[1], [2], [3, 4]]):
            stage_input = x
            for number in numbers:
                blocks = getattr(self, f"block{number}")(x)
                x = blocks + self.skip[number - 1](x) if self.levels >= 4 else blocks
                x = getattr(self, f"group{number}")(x)
            x = self.pool(x)
            if self.levels >= 3:
                x = x + self.stage[stage](stage_input)
        if self.levels >= 2:
            x = x + self.root(first)
        embedding: Tensor = self.fc(x.flatten(1))
        return embedding

    def classifier(self) -> nn.Module:
        return self.fc2


class LightCnnV2(LightCnn):
    def __init__(self, image: Shape, classes: int) -> None:
        super().__init__(image, classes, levels=1)
        self.fc = nn.Linear(flattened(image), self.EMBEDDING)
        self.fc2 = nn.Linear(self.EMBEDDING, classes, bias=False)

    def pool(self, x: Tensor) -> Tensor:
        return max_pool2d(x, 2) + avg_pool2d(x, 2)


class LightCnn9(FaceNetwork):
    def __init__(self, image: Shape, classes: int) -> None:
        super().__init__()
        pool = nn.MaxPool2d(2, ceil_mode=True)
        stem = conv_mfm(image.channels, 48, 5)
        self.features = nn.Sequential(
            stem, pool, Group(48, 96), pool, Group(96, 192), pool, Group(192, 128), Group(128, 128), pool
        )
        self.fc1 = Mfm(nn.Linear(flattened(image), 2 * LightCnn.EMBEDDING))
        self.fc2 = nn.Linear(LightCnn.EMBEDDING, classes)

    def embed(self, images: Tensor) -> Tensor:
        embedding: Tensor = self.fc1(self.features(images).flatten(1))
        return embedding

    def classifier(self) -> nn.Module:
        return self.fc2


@dataclass(frozen=True)
class Architecture:
    model: str
    levels: int
    image: Shape

    @classmethod
    def from_metadata(cls, metadata: dict[str, str]) -> "Architecture":
        return cls(metadata["model"], int(metadata["levels"]), shape(metadata["input"]))

    def network(self, classes: int) -> FaceNetwork:
        if self.model not in MODELS:
            raise ValueError(f"the model {self.model!r} is not one of {', '.join(MODELS)}")
        if self.model.startswith("resnet"):
            return ResNet18(self.image.channels, classes, fine_stem=self.model == "resnet18-new")
        if self.model == "lightcnn9":
            return LightCnn9(self.image, classes)
        if self.model == "lightcnn29v2":
            return LightCnnV2(self.image, classes)
        return LightCnn(self.image, classes, self.levels if self.model == "lmrn" else 1)
