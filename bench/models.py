"""Converts Hugging Face models, checks them against the unconverted ones, and times both.

The models are built from their configs, so nothing is downloaded. It needs `transformers`.
"""

import argparse
import gc
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

import triton_gemm as tg
from bench import recording, untuned
from bench.racing import wall_seconds
from bench.targets import Target, Tolerance, as_table, exit_status
from triton_gemm.core.device import current_gpu
from triton_gemm.report.results import Run

STEPS = 20
_PROMPT_TOKENS = 128
_MOST_MEMORY = 1.10
# Relative to the unconverted model: of the logits in norm, and of any step's loss.
_TOLERANCES = {torch.bfloat16: (2.0**-5, 2.0**-7), torch.float32: (1e-4, 1e-4)}


class Model(NamedTuple):
    architecture: str  # a class of `transformers`
    dtype: torch.dtype
    config: dict[str, int]

    def build(self) -> Any:
        import transformers

        model_class = getattr(transformers, self.architecture)
        torch.manual_seed(0)
        with torch.device("cuda"):
            return model_class._from_config(
                model_class.config_class(**self.config), dtype=self.dtype
            )


def _sizes(width: int, inner: int, layers: int, heads: int, vocabulary: int) -> dict[str, int]:
    return {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "vocab_size": vocabulary,
    }


_LLAMA = "LlamaForCausalLM"
WIDE = Model(
    _LLAMA, torch.bfloat16, _sizes(4096, 14336, 4, 32, 128256) | {"num_key_value_heads": 8}
)
_SMALL = Model(_LLAMA, torch.bfloat16, _sizes(768, 2048, 12, 12, 50257))
_BERT = Model("BertForMaskedLM", torch.float32, _sizes(1024, 4096, 24, 16, 30522))


class Workload(NamedTuple):
    name: str
    model: Model
    task: str  # "training", "decoding" or "graph"
    batch: int
    tokens: int  # the sequence length in training, or else how many to decode
    target: float


WORKLOADS = [
    Workload("Llama-3-8B widths, training", WIDE, "training", 2, 2048, 1.0),
    Workload("Llama-3-8B widths, decoding 1", WIDE, "decoding", 1, 8, 1.0),
    Workload("Llama-3-8B widths, decoding 16", WIDE, "decoding", 16, 8, 1.0),
    Workload("Llama-3-8B widths, decoding 1 in a graph", WIDE, "graph", 1, 8, 1.03),
    Workload("Llama-3-8B widths, decoding 16 in a graph", WIDE, "graph", 16, 8, 1.03),
    Workload("Llama of width 768, training", _SMALL, "training", 8, 1024, 1.15),
    Workload("BERT-large in float32, training", _BERT, "training", 16, 512, 1.5),
]


class Trial(NamedTuple):
    """One model, ready to be timed."""

    timed: Callable[[], float]  # runs, and returns the seconds for one step or token
    logits: torch.Tensor  # on the CPU
    losses: list[float]


def _tokens(workload: Workload, length: int, seed: int) -> torch.Tensor:
    """Low numbers are far the commonest, so there is something to learn."""
    generator = torch.Generator("cuda").manual_seed(seed)
    uniform = torch.rand(workload.batch, length, device="cuda", generator=generator)
    return (workload.model.config["vocab_size"] ** uniform).long() - 1


def _training(model: Any, workload: Workload) -> Trial:
    batches = [_tokens(workload, workload.tokens, seed) for seed in range(STEPS)]
    with torch.no_grad():
        logits = model.eval()(batches[0]).logits[:, -16:].float().cpu()
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=2e-5, fused=True)

    def step(batch: torch.Tensor) -> torch.Tensor:
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    losses = [step(batch).item() for batch in batches]
    return Trial(lambda: wall_seconds(lambda: step(batches[0])), logits, losses)


@torch.no_grad()
def _decoding(model: Any, workload: Workload) -> Trial:
    prompt, tokens = _tokens(workload, _PROMPT_TOKENS, 0), _tokens(workload, workload.tokens, 1)
    cache = model.eval()(prompt, logits_to_keep=1).past_key_values

    @torch.no_grad()
    def decode() -> list[torch.Tensor]:
        return [model(token, past_key_values=cache).logits for token in tokens.split(1, 1)]

    def timed() -> float:
        cache.crop(-workload.tokens)
        return wall_seconds(decode) / workload.tokens

    return Trial(timed, torch.cat(decode(), 1).float().cpu(), [])


@torch.no_grad()
def _decoding_in_a_graph(model: Any, workload: Workload) -> Trial:
    from transformers import StaticCache

    prompt, tokens = _tokens(workload, _PROMPT_TOKENS, 0), _tokens(workload, workload.tokens, 1)
    cache = StaticCache(model.config, _PROMPT_TOKENS + workload.tokens)
    model.eval()(prompt, past_key_values=cache, logits_to_keep=1)
    token, graph = tokens[:, :1].clone(), torch.cuda.CUDAGraph()
    model(token, past_key_values=cache)  # compiles
    with torch.cuda.graph(graph):
        logits = model(token, past_key_values=cache).logits

    def rewind() -> None:
        for layer in cache.layers:
            layer.cumulative_length.fill_(_PROMPT_TOKENS)

    def decode() -> Iterator[torch.Tensor]:
        for each in tokens.split(1, 1):
            token.copy_(each)
            graph.replay()
            yield logits

    def timed(_weights: object = model) -> float:  # a graph does not keep its tensors alive
        rewind()
        return wall_seconds(lambda: list(decode())) / workload.tokens

    rewind()
    return Trial(timed, torch.cat([each.float().cpu() for each in decode()], 1), [])


_TASKS = {"training": _training, "decoding": _decoding, "graph": _decoding_in_a_graph}


def measure(workload: Workload, seconds: float = 3.0) -> dict[str, float]:
    """Time the two models alternately for about `seconds`, swapping their order each round."""
    trials, peaks = [], []
    for convert in (lambda model: model, tg.convert):
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        others = torch.cuda.memory_allocated()
        trials.append(_TASKS[workload.task](convert(workload.model.build()), workload))
        peaks.append(torch.cuda.max_memory_allocated() - others)
    theirs, ours = trials

    times: list[list[float]] = [[], []]
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or len(times[0]) < 6:
        for who in (0, 1, 1, 0):
            times[who].append(trials[who].timed())
    figures = {
        "torch ms": 1000 * statistics.median(times[0]),
        "ours ms": 1000 * statistics.median(times[1]),
        "memory": peaks[1] / peaks[0],
        "logits": ((ours.logits - theirs.logits).norm() / theirs.logits.norm()).item(),
    }
    if ours.losses:
        differences = (
            torch.tensor(ours.losses, dtype=torch.float64) / torch.tensor(theirs.losses) - 1
        )
        figures["losses"] = differences.abs().max().item()  # NaN if any is
        figures["last loss"] = ours.losses[-1] / ours.losses[0]
    return recording.named(workload.name, figures)


def speed(workload: Workload, figures: dict[str, float]) -> float | None:
    theirs, ours = (figures.get(f"{workload.name}: {who} ms") for who in ("torch", "ours"))
    return theirs / ours if theirs and ours else None


def targets(workload: Workload, figures: dict[str, float]) -> Iterator[Target]:
    def figure(name: str, scale: float = 1) -> float | None:
        found = figures.get(f"{workload.name}: {name}")
        return None if found is None else found / scale

    logits, losses = _TOLERANCES[workload.model.dtype]
    yield Target("  torch's time over ours", ">=", workload.target, speed(workload, figures))
    yield Target("  peak memory over torch's", "<=", _MOST_MEMORY, figure("memory"))
    yield Tolerance(
        f"  logits' difference, in units of {logits:.2g}", "<=", 1, figure("logits", logits)
    )
    if workload.task == "training":
        yield Tolerance(
            f"  losses' difference, in units of {losses:.2g}", "<=", 1, figure("losses", losses)
        )
        yield Target(f"  loss after {STEPS} steps over the first", "<", 1, figure("last loss"))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.models", description=__doc__)
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="workloads with this in the name"
    )
    parser.add_argument("--out", type=Path, default=Path("bench-results/models.json"))
    parser.add_argument("--show", type=Path, metavar="RESULTS", help="print a saved run; no GPU")
    args = parser.parse_args()
    chosen = [workload for workload in WORKLOADS if args.only in workload.name]
    if not chosen:
        parser.error(f"the workloads are: {'; '.join(workload.name for workload in WORKLOADS)}")
    try:
        run = Run.load(args.show) if args.show else _new_run()
    except ValueError as error:
        parser.error(str(error))
    every = []
    with untuned.empty_store():
        for workload in chosen:
            if not args.show:
                run.figures |= measure(workload)
                run.save(args.out)
            every += (found := list(targets(workload, run.figures)))
            print(workload.name, as_table(found), sep="\n", flush=True)
    return 0 if args.show else exit_status(every)


def _new_run() -> Run:
    if (device := current_gpu()) is None:
        raise ValueError("this needs a GPU; --show bench/results/h100-models.json needs none")
    try:
        import transformers
    except ImportError:
        raise ValueError("this needs transformers: pip install '.[models]'") from None
    return recording.new_run(device, transformers=transformers.__version__)


if __name__ == "__main__":
    sys.exit(main())
