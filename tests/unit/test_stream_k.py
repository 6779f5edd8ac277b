"""Dealing out tiles and splits of tiles, by the kernel's own functions on plain numbers."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest

from tests.support import H100, legal_configs, problem
from triton_gemm import kernels
from triton_gemm.kernels import stream_k as module
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.scheduler import Tiling
from triton_gemm.kernels.stream_k import StreamK, first_unit, locate_unit, next_unit
from triton_gemm.workloads import shapes

CONFIGS = [
    Config.parse(f"gluon-{text}-stream1")
    for text in (
        "128x256x64-warps8-stages4",
        "128x128x64-warps8-stages5-turns1",
        "16x64x256-warps4-stages4",
    )
]


def units_of(program, programs, stream_k, chunks, monkeypatch):
    language = SimpleNamespace(
        program_id=lambda axis: program,
        num_programs=lambda axis: programs,
        minimum=min,
        where=lambda condition, yes, no: yes if condition else no,
    )
    monkeypatch.setattr(module, "tl", language)
    for chunk in chunks:
        own = stream_k.up_to(chunk.stop)
        unit = first_unit.fn(own, chunk.start)
        while unit < own.units:
            yield locate_unit.fn(unit, own)
            unit = next_unit.fn(unit, own, chunk.start)


@pytest.mark.parametrize("config", CONFIGS, ids=str)
def test_every_step_of_every_tile_is_taken_once(config, monkeypatch):
    draw, kinds = random.Random(0), Counter()
    for _ in range(400):
        fit = draw.choice([1, 7, 132])
        tiles, steps = draw.randint(1, 3 * fit), draw.choice([1, 2, 9, 40, 257])
        stream_k = StreamK.of(
            Tiling(tiles, 1, tiles, steps), config, fit, module.split_cost(problem("1x1x1"), config)
        )
        programs = min(fit, stream_k.units)
        middle = draw.randrange(0, stream_k.whole_tiles or 1, programs)
        chunks = [range(middle)] * (middle > 0) + [range(middle, stream_k.whole_tiles)]
        loads = [
            list(units_of(p, programs, stream_k, chunks, monkeypatch)) for p in range(programs)
        ]
        reached, splits = [0] * tiles, [0] * tiles
        for tile, split, first, last in sorted(unit for load in loads for unit in load):
            assert (split, first) == (splits[tile], reached[tile])
            assert first < last
            reached[tile], splits[tile] = last, split + 1
        assert reached == [steps] * tiles
        assert splits == [1] * stream_k.whole_tiles + [stream_k.splits] * (
            tiles - stream_k.whole_tiles
        )
        longest = max(sum(last - first for *_, first, last in load) for load in loads)
        assert longest < -(-tiles // fit) * steps or stream_k.splits == 1
        kinds[stream_k.splits > 1, stream_k.first_tail < stream_k.units] += 1
    assert len(kinds) == 3


def test_scratch_is_a_padded_copy_of_the_operands_and_64_mib_at_most():
    cases = [case.problem() for name in ("waves", "odd", "batched") for case in shapes.suite(name)]
    for lowered in [*cases, problem("1700x2570x99999"), problem("257x1031x50001", dtype="fp64")]:
        a, b, _ = lowered.operands
        padded = lowered.matrices * sum(
            (x.rows + 63) * (x.cols + 63) * x.dtype.itemsize for x in (a, b)
        )
        for config in {c.unordered: c for c in legal_configs(lowered, H100)}.values():
            scratch = max(x.scratch_bytes for x in kernels.launches(lowered, H100, config))
            assert scratch <= padded * bool(config.option("repack")) + 64 * 2**20
            assert scratch == 0 or any(map(config.option, ("repack", "split", "stream")))
