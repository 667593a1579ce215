"""The joint loss, ArcFace and CosFace. Masks stand in for branches, so a step never waits for the device."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

CENTER_WEIGHT = 8.0
TRIPLET_WEIGHT = 6.0
MARGIN = 0.2
CENTER_RATE = 0.5


def largest(scores: Tensor, allowed: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's first largest allowed score and its column, which mean nothing where none is allowed."""
    columns = scores.detach().masked_fill(~allowed, -torch.inf).argmax(1)
    return scores.gather(1, columns[:, None])[:, 0], columns


def mean_hinge(heights: Tensor, counted: Tensor) -> Tensor:
    return (heights.relu() * counted).sum() / counted.sum().clamp_min(1)


class JointLoss(nn.Module):
    centres: Tensor
    moved: Tensor

    def __init__(self, classes: int, width: int) -> None:
        super().__init__()
        self.register_buffer("centres", torch.zeros(classes, width))
        self.register_buffer("moved", torch.zeros(classes, dtype=torch.bool))

    def forward(self, embedding: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
        """Returns the total, then the softmax, center, triplet and penalty terms, and moves the centres."""
        features = normalize(embedding)
        offsets = features - self.centres[labels]
        spread = offsets.square().sum(1)
        distances = (features[:, None] - features[None]).square().sum(2)
        same = labels[:, None] == labels[None]
        samples = torch.arange(len(labels), device=labels.device)
        positives = same & (samples[:, None] != samples[None])
        has_negative = (~same).any(1)

        farthest_positive, _ = largest(distances, positives)
        nearest_negative = -largest(-distances, ~same)[0]
        triplet = mean_hinge(farthest_positive - nearest_negative + MARGIN, positives.any(1) & has_negative)

        # A class's hinge is counted at its anchor, the sample nearest to its centre.
        outermost, _ = largest(spread.expand_as(distances), same)
        _, anchors = largest(-spread.expand_as(distances), same)
        counted = (anchors == samples) & has_negative & self.moved[labels]
        penalty = mean_hinge(2 * outermost - spread - nearest_negative, counted)

        with torch.no_grad():
            self.centres.index_add_(0, labels, CENTER_RATE * offsets / (same.sum(1, keepdim=True) + 1))
            self.moved.index_fill_(0, labels, 1)

        softmax, center = cross_entropy(logits, labels), spread.mean() / 2
        total = softmax + CENTER_WEIGHT * center + TRIPLET_WEIGHT * (triplet + penalty)
        return torch.stack([total, softmax, center, triplet, penalty])


def scaled_cosines(embedding: Tensor, weight: Tensor, scale: float) -> Tensor:
    return scale * normalize(embedding) @ normalize(weight).T


def margin_loss(logits: Tensor, labels: Tensor, kind: str, margin: float, scale: float) -> Tensor:
    """ArcFace or CosFace on scaled cosines. It goes through the angle, so no cosine may be 1 or -1."""
    own = logits.gather(1, labels[:, None]) / scale
    if kind == "ArcFace":
        angle = own.acos() + margin
        lowered = torch.where(angle < math.pi, angle.cos(), own - margin * math.sin(margin))
    else:
        lowered = own - margin
    return cross_entropy(logits.scatter(1, labels[:, None], scale * lowered), labels)
