"""The warp-specialised family for Hopper, in Gluon, Triton's lower-level language.

Gluon is experimental, so nothing here imports it until a launch needs it.
"""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
import triton

from triton_gemm.device import Device
from triton_gemm.kernels import costs, descriptors, partials
from triton_gemm.kernels.addressing import strided
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.costs import Demands
from triton_gemm.kernels.family import Family, FamilyUnavailable
from triton_gemm.kernels.gluon.design import WARPGROUP, Design, can_stream
from triton_gemm.kernels.launch import Argument, Constant, Launch, Slot
from triton_gemm.kernels.schedule import Tiling, band_rows, even_programs, in_each_order
from triton_gemm.kernels.shares import Shares
from triton_gemm.problem import Problem

_WGMMA_ROWS = 64
_BATCH_DIMS = 3  # a descriptor has at most five

# Rows of (block_m, block_n, block_k, num_warps, num_stages). The loader's warp is not counted.
_SHARED_TILES = [
    (128, 256, 64, 8, 4),
    (256, 128, 64, 8, 4),
    (192, 256, 64, 12, 3),
    (192, 192, 64, 12, 4),
    (192, 160, 64, 12, 4),
    (192, 144, 64, 12, 4),
    (192, 128, 64, 12, 5),
    (128, 192, 64, 8, 4),
    (128, 128, 128, 8, 3),
    (128, 96, 64, 8, 7),
    (128, 64, 128, 8, 4),
    (128, 32, 128, 4, 5),
    (64, 128, 128, 4, 4),
    (64, 64, 128, 4, 6),
    (64, 32, 256, 4, 4),
    (64, 16, 256, 4, 5),
    (64, 16, 128, 4, 5),
    (32, 64, 256, 4, 4),
    (16, 64, 256, 4, 4),
    (16, 64, 128, 4, 5),
]
_TILES_IN_TURN = [
    (128, 192, 64, 8, 4),
    (128, 128, 64, 8, 5),
    (128, 64, 64, 8, 8),
    (64, 128, 64, 8, 8),
    (64, 64, 64, 8, 8),
]
_NICHES = {
    *((192, block_n, False) for block_n in (128, 144, 160, 256)),
    *((128, block_n, False) for block_n in (32, 96, 128, 192)),
    (256, 128, False),
    (128, 64, True),
}
_TILES = [
    *in_each_order("gluon", _SHARED_TILES),
    *(config.with_option("turns", 1) for config in in_each_order("gluon", _TILES_IN_TURN)),
]
_SPACE = [*_TILES, *(config.with_option("stream", 1) for config in _TILES if can_stream(config))]


class GluonFamily(Family):
    name = "gluon"
    _failure_lock = threading.Lock()

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if device.interpreted:
            return "does not run in Triton's interpreter"
        return self.failure or descriptors.why_unloadable(problem, device, _BATCH_DIMS, _SPACE)

    def space(self, problem: Problem, device: Device) -> list[Config]:
        return _SPACE

    def shared_bytes(self, problem: Problem, device: Device, config: Config) -> int:
        problem, config = _oriented(problem, config)
        return Design.of(problem, device, config).shared_bytes

    def demands(self, problem: Problem, device: Device, config: Config) -> Demands:
        problem, config = _oriented(problem, config)
        design = Design.of(problem, device, config)
        a_reads = 1 if design.a_in_registers else len(design.widths)
        return Demands(
            path="gluon, in turn" if design.turns else f"gluon, {design.consumers} consumers",
            resident=2 if design.turns else 1,
            prefetched=config.num_stages - 1,
            feed=costs.feed_clocks(problem, config, _WGMMA_ROWS, config.block_n // a_reads),
            loads=design.sharers + len(design.widths),
            stores=0 if design.store_buffers else costs.results_per_thread(config),
            cut_programs=config.option("stream"),
            niche=(config.block_m, config.block_n, design.turns) in _NICHES,
        )

    def launches(self, problem: Problem, device: Device, config: Config) -> list[Launch]:
        a_slot, b_slot = (Slot.B, Slot.A) if _is_swapped(config) else (Slot.A, Slot.B)
        problem, config = _oriented(problem, config)
        (a, b, out), batch = problem.operands, problem.batch
        design, tiling = Design.of(problem, device, config), Tiling.of(problem, config)
        shares = Shares.of(tiling, config, device.sm_count * config.option("stream"))
        scratch, scratch_bytes = partials.scratch(
            shares, design.sharers, design.rows * design.block_n, torch.float32
        )
        absent = Constant(None)

        def b_piece(width: int) -> Argument:
            return (
                descriptors.describe(b_slot, b, batch, design.block_k, width) if width else absent
            )

        def strip(width: int) -> Argument:
            if not (width and design.store_buffers):
                return absent
            return descriptors.describe(Slot.OUT, out, batch, design.rows, width)

        arguments: dict[str, Argument] = {
            "a": descriptors.describe(a_slot, a, batch, design.rows, design.block_k),
            "b_wide": b_piece(design.widths[0]),
            "b_narrow": b_piece(design.block_n - design.widths[0]),
            "out_wide": strip(design.strip_n),
            "out_narrow": strip(design.block_n % design.strip_n),
            "out_strided": absent if design.store_buffers else strided(Slot.OUT, out, wide=False),
            "scratch": scratch if can_stream(config) else absent,
            "batch": batch,
            "order": (tiling.tiles_m, tiling.tiles_n, band_rows(tiling, config)),
            "shares": shares,
            "design": Constant(design),
        }
        programs = min(device.sm_count, shares.jobs)
        if shares.parts == 1:
            programs = even_programs(tiling.tiles, programs)
        with self.giving_up_on_error():
            from triton_gemm.kernels.gluon.kernel import gluon_gemm

        registers = design.starting_registers
        return [
            Launch(gluon_gemm, programs, arguments, WARPGROUP, 1, True, scratch_bytes, registers)
        ]

    @contextmanager
    def giving_up_on_error(self) -> Iterator[None]:
        """For all that touches Gluon. An error warns, once, and becomes `FamilyUnavailable`."""
        try:
            yield
        except (OSError, MemoryError, FamilyUnavailable):  # a full disk is no fault of Gluon's
            raise
        except Exception as error:  # the compiler raises many kinds
            with self._failure_lock:
                if self.failure is None:
                    cause = str(error).strip().rpartition("\n")[2] or repr(error)
                    self.failure = f"does not build under Triton {triton.__version__} ({cause})"
                    message = f"triton_gemm's gluon kernel {self.failure}; slower ones are used"
                    warnings.warn(message, stacklevel=2)
            raise FamilyUnavailable(f"the gluon kernel {self.failure}") from error


def _is_swapped(config: Config) -> bool:
    """wgmma takes 64 rows at a time but as few as 8 columns, so few rows become the columns."""
    return config.block_m % _WGMMA_ROWS != 0


def _oriented(problem: Problem, config: Config) -> tuple[Problem, Config]:
    if not _is_swapped(config):
        return problem, config
    return problem.transposed(), replace(config, block_m=config.block_n, block_n=config.block_m)


FAMILY = GluonFamily()
