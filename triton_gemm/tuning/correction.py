"""A small network that corrects the formula's estimates. It is trained on measured timings.

The formula is smooth, but real times have sudden jumps in them. The network only sees designs
that the formula ranks high, and can at most double or halve a time.
"""

import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from triton_gemm.tuning.features import Features, Sizes
from triton_gemm.tuning.formula import Estimate

NETWORK = Path(__file__).parent / "tables" / "correction.json"
LIMIT = np.log(2)
_SIDES = 4  # the batch, M, N and K, which `estimate_features` begins with


class Network(NamedTuple):
    """An averaged ensemble, trained from different seeds. A layer's first axis is the member."""

    paths: list[str]  # the kernel paths that it was trained on
    least: Any  # each feature's range in training; inputs are clipped to it
    most: Any
    layers: list[tuple[Any, Any]]  # weights and biases

    def factors(self, of_designs: Any, of_estimates: Any) -> Any:
        """A factor for each design's time. The inputs' last two axes are design and feature."""
        features = np.concatenate([of_designs, of_estimates], axis=-1)
        values = np.clip(features, self.least, self.most)[..., None, :, :]
        for weights, biases in self.layers[:-1]:
            values = np.maximum(values @ weights + biases, 0)
        weights, biases = self.layers[-1]
        logs = LIMIT * np.tanh((values @ weights + biases)[..., 0] / LIMIT).mean(axis=-2)
        sides = slice(of_designs.shape[-1], of_designs.shape[-1] + _SIDES)
        seen = of_designs[..., : len(self.paths)].any(axis=-1)
        seen = seen & (features[..., sides] <= self.most[sides]).all(axis=-1)
        # Rounded, so that equal designs stay equal whichever way BLAS adds.
        return np.exp(logs * seen).round(4)


@functools.cache
def network() -> Network:
    """`python -m bench.fit` writes it."""
    saved = json.loads(NETWORK.read_text())
    layers = [(np.array(weights), np.array(biases)) for weights, biases in saved["layers"]]
    return Network(saved["paths"], np.array(saved["least"]), np.array(saved["most"]), layers)


def design_features(t: Features, paths: Sequence[str]) -> Any:
    """A row for each design. The first columns say which of `paths` it takes."""
    d = t.usage
    counts = [t.block_batch, t.block_m, t.block_n, t.block_k, t.warps, t.math, t.element_bytes]
    counts += [d.resident, 1 + d.prefetched, 1 + d.loads, 1 + d.stores]
    layouts = [x for block in (t.a, t.b) for x in (block.k_major, block.off_line, block.off_sector)]
    flags = [t.out_off_line, t.out_off_sector, t.repacks, t.transposes_a, t.ping_pong]
    return np.array([*(d.path == path for path in paths), *np.log(counts), *layouts, *flags]).T


def estimate_features(s: Sizes, e: Estimate) -> Any:
    """The features that depend on the sizes, stacked along a new last axis."""
    sides = np.log(np.broadcast_arrays(s.matrices, s.m, s.n, s.k, e.us))
    counts = np.log([e.waves, e.steps, e.splits, e.row_blocks, e.col_blocks])
    waves, split_waves = np.ceil(e.waves), e.waves * e.splits
    fills = [np.minimum(e.waves, 1), e.waves / waves, split_waves / np.ceil(split_waves)]
    fills += [e.rows_inside, e.cols_inside, e.depth_inside]
    fewness = 1 / np.array([waves, e.row_blocks, e.col_blocks, e.steps, e.splits])
    shares = np.array([e.sm_us, e.shared_us, e.dram_us, e.fix_up_us, e.copy_us]) / e.us
    return np.moveaxis(np.concatenate([sides, counts, fills, fewness, shares]), 0, -1)
