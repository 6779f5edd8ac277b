"""Trains the network that corrects the cost model's formula."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch

from triton_gemm.tuning.correction import LIMIT, Network

# Chosen by the score on a third of the fitting shapes, with the training on the rest.
_MEMBERS, _WIDTHS = 4, (48, 24)
_STEPS, _RATE, _DECAY = 600, 0.01, 5e-5
_OUTLIER = 0.05  # log errors past this count linearly
_FORGIVEN = 0.8  # the discount on an error common to a shape's configs: it changes no choice


def train(paths: list[str], features: Any, missed: Any, shape: Any, importance: Any) -> Network:
    """Each array has a row for a timing. `missed` is the logarithm of measured over estimated."""
    mean, spread = features.mean(axis=0), features.std(axis=0) + 1e-6
    data = [torch.tensor(x).float() for x in ((features - mean) / spread, missed, importance)]
    members = [_member(seed, torch.tensor(shape), *data) for seed in range(_MEMBERS)]
    layers = [
        (
            np.array([x.weight.T.tolist() for x in layer]),
            np.array([[x.bias.tolist()] for x in layer]),
        )
        for layer in zip(*members, strict=True)
    ]
    weights, biases = layers[0]  # fold the features' normalisation into the first layer
    layers[0] = weights / spread[:, None], biases - (mean / spread)[None] @ weights
    return Network(paths, features.min(axis=0), features.max(axis=0), layers)


def _member(
    seed: int,
    shape: torch.Tensor,
    features: torch.Tensor,
    missed: torch.Tensor,
    importance: torch.Tensor,
) -> list[torch.nn.Linear]:
    torch.manual_seed(seed)
    layers = [torch.nn.Linear(*sides) for sides in pairwise((features.shape[1], *_WIDTHS, 1))]
    model = torch.nn.Sequential(*(x for layer in layers for x in (torch.nn.ReLU(), layer)))[1:]
    optimizer = torch.optim.Adam(model.parameters(), _RATE, weight_decay=_DECAY)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _STEPS)

    def shape_sums(values: torch.Tensor) -> torch.Tensor:
        return torch.zeros(int(shape.max()) + 1).index_add(0, shape, values)[shape]

    share = importance / shape_sums(importance)
    for _ in range(_STEPS):
        errors = LIMIT * torch.tanh(model(features)[:, 0] / LIMIT) - missed
        forgiven = _FORGIVEN * shape_sums(errors * share)
        loss = torch.nn.functional.smooth_l1_loss(errors, forgiven, reduction="none", beta=_OUTLIER)
        optimizer.zero_grad()
        (loss @ importance / importance.sum()).backward()
        optimizer.step()
        schedule.step()
    return layers
