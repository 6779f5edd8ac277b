"""The choice of a config without timing: `config=`, the store, the shipped table, the model."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

from triton_gemm import kernels
from triton_gemm.core.device import Device
from triton_gemm.core.problem import Problem
from triton_gemm.kernels import repack
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.launch import Launch
from triton_gemm.runtime import TRITON_VERSION, NoLauncher, compiler
from triton_gemm.runtime.compiler import OutOfResources
from triton_gemm.tuning import cost_model, relevance
from triton_gemm.tuning.store import Record, Records

TABLES = Path(__file__).parent / "tables"

_Loaded = TypeVar("_Loaded")
_warned: set[str] = set()


class NothingBuilds(RuntimeError):
    pass


class Choice(NamedTuple):
    config: Config
    source: str  # "config", "store", "table" or "model"
    record: Record | None = None
    predicted_us: float | None = None  # if it is the model's


@functools.cache
def shipped_records() -> Records:
    tables = [Records.read(path) for path in sorted(TABLES.glob("*.jsonl"))]
    return Records(
        [record for table in tables for record in table.all],
        [complaint for table in tables for complaint in table.complaints],
    )


def choices(
    problem: Problem, device: Device, records: Records, requested: Config | None = None
) -> Iterator[Choice]:
    """Legal configs in the order of choice. Later ones are fallbacks if the first does not load."""
    if requested is not None and problem.flops:  # a pinned config must survive an empty batch
        reason = kernels.why_illegal(problem, device, requested)
        if reason is None:
            yield Choice(requested, "config")
        elif isinstance(reason, kernels.Lacking):
            message = _cannot_run(requested, problem, device, reason)
            warnings.warn(f"{message}; another is used", stacklevel=2)
        else:
            raise ValueError(_cannot_run(requested, problem, device, reason))

    for record in legal_records(problem, device, records):
        is_relevant = relevance.applies(record, problem, device)
        if is_relevant and _may_follow_timing(problem, device, record.config):
            yield Choice(record.config, "store", record)
    yield from _untuned_choices(problem, device)


def _cannot_run(config: Config, problem: Problem, device: Device, reason: object) -> str:
    return f"config {config} cannot run {problem} on {device.name}: {reason}"


def _may_follow_timing(problem: Problem, device: Device, config: Config) -> bool:
    """With deterministic algorithms on, a tuned config must give the untuned one's exact bits."""
    if not torch.are_deterministic_algorithms_enabled():
        return True
    untuned = next(_untuned_choices(problem, device)).config
    return kernels.give_same_bits(problem, device, config, untuned)


def _untuned_choices(problem: Problem, device: Device) -> Iterator[Choice]:
    for record in legal_records(problem, device, shipped_records()):
        if record.m == problem.m and relevance.applies(record, problem, device):
            yield Choice(record.config, "table", record)
    for config, time_us in cost_model.predictions(problem, device):
        if not (config.option("repack") and repack.only_on_request(problem)):
            yield Choice(config, "model", predicted_us=time_us)


def first_that_loads(
    problem: Problem,
    device: Device,
    records: Records,
    load: Callable[[Sequence[Launch]], _Loaded],
    requested: Config | None = None,
    *,
    scratch: bool = True,
) -> tuple[Config, _Loaded]:
    """The first choice that builds and fits the GPU, and `load`'s result for it.

    A family that fails to build is skipped for this problem only. Raises `NothingBuilds` if no
    family is left.
    """
    failures: dict[str, str] = {}
    unlaunchable: set[str] = set()
    for config, source, *_ in choices(problem, device, records, requested):
        if config.kernel in failures or config.kernel in unlaunchable:
            continue
        try:
            launches = kernels.launches(problem, device, config)
            if not scratch and any(launch.scratch_bytes for launch in launches):
                continue
            loaded = load(launches)
        except (OutOfResources, NoLauncher) as error:
            if isinstance(error, NoLauncher):
                unlaunchable.add(config.kernel)
            if source == "config":
                message = _cannot_run(config, problem, device, error)
                warnings.warn(f"{message}; another is used", stacklevel=2)
        except compiler.NOT_THE_KERNELS_FAULT:
            raise
        except Exception as error:  # Triton's compiler raises many kinds
            failures[config.kernel] = compiler.describe_failure(error)
        else:
            for family, cause in failures.items():
                warn_once(
                    family,
                    f"triton_gemm's {family} kernel does not build for {problem} under Triton "
                    f"{TRITON_VERSION} ({cause}). Wherever it fails, a slower kernel runs",
                )
            return config, loaded
    cause = next(iter(failures.values()), f"none fits {device.name}")
    raise NothingBuilds(f"no kernel builds for {problem} under Triton {TRITON_VERSION} ({cause})")


def warn_once(subject: str, message: str) -> None:
    """Warn once per process for each `subject`, even if later messages differ."""
    if subject not in _warned:
        _warned.add(subject)
        warnings.warn(message, stacklevel=3)


def legal_records(problem: Problem, device: Device, records: Records) -> list[Record]:
    if not records.all:  # most stores are empty, and a key takes time to make
        return []
    return [
        record
        for record in records.serving(problem, device)
        if kernels.why_illegal(problem, device, record.config) is None
    ]
