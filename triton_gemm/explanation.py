"""What `tg.explain` returns."""

from dataclasses import dataclass, field

from triton_gemm import kernels
from triton_gemm.core.device import Device
from triton_gemm.core.embedding import as_real
from triton_gemm.core.problem import Problem
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.scheduler import Tiling
from triton_gemm.tuning import cost_model, selection
from triton_gemm.tuning.store import Records

_SOURCES = {
    "config": "the config= argument",
    "store": "your tuning store",
    "table": "the shipped table",
    "model": "the cost model",
}


@dataclass(frozen=True, repr=False)
class Explanation:
    """How a product would run. Print it for the details.

    `source` is `config`, `store`, `table` or `model`. For a product that torch computes, `kernel`
    and `source` are `torch`, and `config` and `predicted_us` are None.
    """

    kernel: str
    config: Config | None
    source: str
    predicted_us: float | None
    _details: tuple[tuple[str, str], ...] = field(default=(), compare=False)

    def __repr__(self) -> str:
        return "\n".join(f"{label:<10}{text}" for label, text in self._details)


def explain_problem(
    problem: Problem, device: Device, records: Records, requested: Config | None = None
) -> Explanation:
    config, source, record, _ = next(selection.choices(problem, device, records, requested))
    predicted_us = cost_model.predicted_us(problem, device, config)
    origin = f"{source}: {_SOURCES[source]}"
    if record is not None:
        origin += f" ({record.time_us} us at M {record.m} under Triton {record.triton})"
    tile = kernels.fitted(problem, device, config)
    count = Tiling.of(kernels.first_panel(problem, config), tile).tiles
    tiles = f"{count} of {tile.block_m}x{tile.block_n}"
    details = [
        ("problem", f"{problem} on {device.name}"),
        ("kernel", config.kernel),
        ("config", str(config)),
        ("source", origin),
        ("tiles", f"{tiles} on {device.sm_count} SMs"),
        ("predicted", f"{predicted_us:.1f} us"),
    ]
    if config.option("repack"):
        details.append(("repacked", "operands that lie badly are first copied to scratch"))
    if config.kernel == "planes":
        details.append(("guarded", "tiles that fp16x3 might get wrong take longer"))
    usable = {route.family for route in kernels.routes(problem, device)}
    details += [
        ("not used", f"the {name} kernel {family.why_not(as_real(problem), device)}")
        for name, family in kernels.FAMILIES.items()
        if family not in usable
    ]
    return Explanation(config.kernel, config, source, predicted_us, tuple(details))


def explain_fallback(reason: str) -> Explanation:
    return Explanation("torch", None, "torch", None, (("kernel", "torch"), ("because", reason)))
