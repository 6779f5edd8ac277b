"""What `tg.enable()` took and what it left, and `tg.summary()`."""

import textwrap
from dataclasses import dataclass
from typing import NamedTuple

from triton_gemm.override.native import Tally
from triton_gemm.report.display import ABSENT, counted, duration
from triton_gemm.tuning import verdicts

_HEADINGS = ("", "dtype", "calls", "torch", "now", "")
_GET_FLOAT32_BACK = (
    'torch.set_float32_matmul_precision("highest") and allow_tf32 = False ask for CUDA cores, '
    'and so forgo the float32 gain. tg.enable(precision="fp32") gives it back, with less error.'
)

# By dtype and the reason for leaving. They are kept for good: `kernel.cpp` has their addresses.
_tallies: dict[tuple[str, str], Tally] = {}


class Row(NamedTuple):
    """The products of one dtype that were taken, or that were left for one reason."""

    dtype: str
    why_left: str  # empty for those that were taken
    calls: int
    torch_us: float  # estimates of all the calls' GPU time, by torch alone and as they ran
    our_us: float


@dataclass(frozen=True, repr=False)
class Summary:
    """Print it for a table. `taken` and `left` count calls."""

    rows: tuple[Row, ...]

    @property
    def taken(self) -> int:
        return sum(row.calls for row in self.rows if not row.why_left)

    @property
    def left(self) -> int:
        return sum(row.calls for row in self.rows if row.why_left)

    def __repr__(self) -> str:
        if not self.rows:
            return "triton_gemm has seen no product on a GPU since tg.enable()."
        before = sum(row.torch_us for row in self.rows)
        after = sum(row.our_us for row in self.rows)
        lines = [
            f"triton_gemm took {counted(self.taken, 'product')} and left {self.left:,} to torch."
        ]
        if before:
            lines += [
                f"Their estimated GPU time went from {duration(before)} to {duration(after)}."
            ]
        cells = [_HEADINGS, *map(_cells, self.rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        for row in cells:
            aligned = (f"{x:{side}{n}}" for x, side, n in zip(row, "<<>>><", widths, strict=True))
            lines.append("  ".join(aligned).rstrip())
        if any(row.why_left == verdicts.CUDA_CORES for row in self.rows):
            lines += textwrap.wrap(_GET_FLOAT32_BACK, 100)
        return "\n".join(lines)


def summary() -> Summary:
    """The calls that `enable` has taken and left since it was last switched on.

    A CUDA graph's products count once, when it is captured.
    """
    rows = [
        Row(*kind, tally.calls, tally.torch_ns / 1000, tally.our_ns / 1000)
        for kind, tally in list(_tallies.items())
        if tally.calls
    ]
    return Summary(tuple(sorted(rows, key=lambda row: (bool(row.why_left), -row.torch_us, row))))


def tally_for(dtype: str, why_left: str) -> Tally:
    return _tallies.setdefault((dtype, why_left), Tally())


def reset() -> None:
    for tally in list(_tallies.values()):
        tally.calls = tally.torch_ns = tally.our_ns = 0


def _cells(row: Row) -> tuple[str, ...]:
    times = [duration(us) if us else ABSENT for us in (row.torch_us, row.our_us)]
    return "left" if row.why_left else "taken", row.dtype, f"{row.calls:,}", *times, row.why_left
