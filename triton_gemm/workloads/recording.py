"""`tg.record`: from the products that a program ran to a shapes file (docs/workflow.md)."""

import fcntl
import os
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from triton_gemm import modes
from triton_gemm.core import rules
from triton_gemm.core.call import GROUPED, SCALED, Call
from triton_gemm.core.lowering import lower
from triton_gemm.dispatch import counting
from triton_gemm.epilogues.builtin import PLAIN
from triton_gemm.ops import intercept
from triton_gemm.ops.torch_products import SPECIAL, TorchProduct
from triton_gemm.workloads import shapes, variants
from triton_gemm.workloads.case import Case
from triton_gemm.workloads.ranks import Rank

_COLUMNS = (
    "op", "dtype", "layout", "batch", "m", "n", "k", "count", "out_dtype", "strides", "variants",
)  # fmt: skip
_USERS_FRAME = 5  # past Dynamo's wrapper, `record` and contextlib
_saving = threading.Lock()  # or a block could write an older tally over another's newer one


@contextmanager
def record(path: str | os.PathLike[str]) -> Iterator[None]:
    """Write the products that run in this block, with their counts, to a shapes file.

    It sees torch's products as well as ours, in every thread and on any device, and changes no
    result. The file is replaced when the block ends, even by an exception. Under `torchrun` the
    ranks share it, and each replaces its own rows.
    """
    target, rank, process = Path(path).expanduser().resolve(), Rank.current(), os.getpid()
    target.open("a").close()  # fail now, not after the program has run
    with intercept.handling(_count), counting.tallying(target) as tally:
        try:
            yield
        finally:
            if os.getpid() == process:  # a forked child has only a copy of the tally
                with _saving:
                    torch.compiler.disable(_save)(tally.counts(), target, rank)


def _count(product: TorchProduct, proceed: Callable[[], torch.Tensor]) -> torch.Tensor:
    call = _special(product) if product.name in SPECIAL else product.whole()
    kind, settings = None if call else f"torch.{product.name}", modes.for_torchs_products()
    call = (call or product.bare())._replace(precision=settings.precision, mode=settings.mode)
    with counting.counted(call, kind, is_torchs=True):
        return proceed()


def _special(product: TorchProduct) -> Call | None:
    """With its scales or offsets. None for a form that our kernels lack."""
    if (call := product.whole()) is not None:
        try:
            rules.check(call._replace(out=None))
        except RuntimeError:
            return None
    return call


def _save(seen: Counter[counting.Seen], path: Path, rank: Rank) -> None:
    cases, left_out = _as_cases(seen)
    costliest = sorted(cases, key=lambda c: cases[c] * c.batch * c.m * c.n * c.k, reverse=True)
    cells = ({**vars(case), "count": cases[case]} for case in costliest)
    rows = [",".join(str(row[name]) for name in _COLUMNS) for row in cells]
    written = _write(path, rows, rank)

    if dropped := sum(cases[case] for case in costliest[written:]):
        left_out[f"the cheapest shapes, past {shapes.MAX_ROWS:,} rows"] = dropped
    if left_out:
        kinds = "; ".join(f"{kind} ({count})" for kind, count in left_out.most_common())
        warnings.warn(f"{path} leaves out these products (calls): {kinds}", stacklevel=_USERS_FRAME)
    elif not rows:
        message = f"{path} has no shapes: no product ran, other than on fake or empty tensors"
        warnings.warn(message, stacklevel=_USERS_FRAME)


def _as_cases(seen: Counter[counting.Seen]) -> tuple[Counter[Case], Counter[str]]:
    """The calls of each case, and of each kind of product that no case describes."""
    counts: Counter[Case] = Counter()
    found: dict[Case, set[str]] = {}
    left_out: Counter[str] = Counter()
    for product, count in seen.items():
        if isinstance(product, str):
            left_out[product] += count
        elif (problem := lower(_for_a_row(product))).flops:
            counts[case := Case.of(problem)] += count
            found.setdefault(case, set()).add(variants.of(lower(product.call)))
    cases = {replace(x, variants=variants.cell(found[x])): count for x, count in counts.items()}
    return Counter(cases), left_out


def _for_a_row(product: counting.Product) -> Call:
    """torch's `addmm` is a plain product there, since that is what the report races."""
    call = product.call._replace(mode=0)
    if product.is_torchs and call.op not in (SCALED, GROUPED):
        return call._replace(tensors=call.tensors[:2], scalars=(), epilogue=PLAIN)
    return call


def _write(path: Path, rows: list[str], rank: Rank) -> int:
    """Returns how many of the rows there was room for."""
    head, kept = [shapes.VERSION_LINE, ",".join(_COLUMNS)], []
    with path.open("a+", encoding="utf-8", errors="replace") as file:
        if rank.world_size > 1:
            fcntl.flock(file, fcntl.LOCK_EX)
            head[-1] += f",{shapes.RANK_COLUMN}"
            rows = [f"{row},{rank.number}" for row in rows]
            file.seek(0)
            if (lines := file.read().splitlines())[: len(head)] == head:
                others = {str(number) for number in range(rank.world_size) if number != rank.number}
                kept = [line for line in lines if line.rpartition(",")[2] in others]
        rows = rows[: max(0, shapes.MAX_ROWS - len(kept))]
        file.truncate(0)
        file.writelines(f"{line}\n" for line in (*head, *kept, *rows))
    return len(rows)
