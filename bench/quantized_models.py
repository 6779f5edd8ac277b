"""Times a Llama-3-8B with quantised weights against itself in bf16, and scores a real model.

The Llama has random weights. Its layers are transformers' own, compiled one at a time. The real
model is downloaded, unless `--model` names a folder.
"""

import argparse
import copy
import math
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from torch import Tensor

import triton_gemm as tg
from bench import models, recording
from bench.racing import Figures, relative_error, wall_seconds
from bench.targets import Target, Tolerance
from triton_gemm.core.device import current_gpu

SCORED_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMATS = ("int4", "int8", "fp8")
MOST_PERPLEXITY_CHANGE = 0.005
_LLAMA = models.WIDE._replace(config=models.WIDE.config | {"num_hidden_layers": 32})
_CONTEXT = 256  # tokens that a decoding step attends to
_TEXTS, _TEXT_TOKENS = 16, 1024
_ROUNDS = 12


class Workload(NamedTuple):
    name: str
    format: str
    activations: str | None
    batch: int
    tokens: int
    target: float
    tolerance: float  # for the logits, in norm, against the dequantised model's


WORKLOADS = [
    Workload("Decoding in int4, batch 1", "int4", None, 1, 1, 2.1, 2.0**-4),
    Workload("Decoding in int4, batch 16", "int4", None, 16, 1, 1.8, 2.0**-4),
    Workload("Prefill of 4,096 tokens in FP8", "fp8", "fp8", 1, 4096, 1.35, 0.5),
]


class _Cache:
    """One layer's keys and values. Each step writes the last of them, so its length is fixed."""

    def __init__(self, config: Any, batch: int) -> None:
        shape = batch, config.num_key_value_heads, _CONTEXT, config.head_dim
        self.keys, self.values = (torch.randn(shape, device="cuda").bfloat16() for _ in "kv")

    def update(self, keys: Tensor, values: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        self.keys[:, :, -1:], self.values[:, :, -1:] = keys, values
        return self.keys, self.values


def _pair(model: Any, format: str, activations: str | None) -> tuple[Any, Any]:
    """The model with its weights dequantised, and with them quantised."""
    ours = tg.quantize_(copy.deepcopy(model), format, activations=activations)
    theirs = copy.deepcopy(ours)
    for layer in theirs.modules():
        if isinstance(getattr(layer, "weight", None), tg.QuantizedTensor):
            layer.weight = torch.nn.Parameter(layer.weight.dequantize())
    return theirs, ours


@torch.compile(fullgraph=True, dynamic=False)
def _run_layer(layer: Any, x: Tensor, angles: Any, cache: Any) -> Tensor:
    return layer(x, position_embeddings=angles, past_key_values=cache)


def _in_a_graph(model: Any, workload: Workload) -> tuple[Callable[[], None], Tensor]:
    """A function that runs one step, and the last token's logits."""
    torch.manual_seed(0)
    inner, is_decoding = model.model, workload.tokens == 1
    tokens = torch.randint(model.config.vocab_size, (workload.batch, workload.tokens)).cuda()
    positions = torch.arange(workload.tokens).cuda()[None] + is_decoding * (_CONTEXT - 1)
    caches = [_Cache(model.config, workload.batch) if is_decoding else None for _ in inner.layers]

    def step() -> Tensor:
        x = inner.embed_tokens(tokens)
        angles = inner.rotary_emb(x, positions)
        for layer, cache in zip(inner.layers, caches, strict=True):
            layer.self_attn.layer_idx = 0  # or Dynamo would compile each layer anew
            x = _run_layer(layer, x, angles, cache)
        return model.lm_head(inner.norm(x[:, -1]))

    step()  # compiles
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        logits = step()

    def replay(_tensors: object = step) -> None:  # a graph does not keep its tensors alive
        graph.replay()

    return replay, logits


@torch.no_grad()
def measure(workload: Workload) -> Figures:
    pair = _pair(_LLAMA.build().eval(), workload.format, workload.activations)
    steps, (expected, found) = zip(*(_in_a_graph(x, workload) for x in pair), strict=True)
    times: list[list[float]] = [[], []]
    for who in [0, 1, 1, 0] * (_ROUNDS // 2):
        times[who].append(1000 * wall_seconds(steps[who]))
    theirs, ours = map(statistics.median, times)
    return {
        "torch ms": theirs,
        "ours ms": ours,
        "ratio": theirs / ours,
        "logits": relative_error([found], [expected]),
    }


@torch.no_grad()
def perplexities(name: str) -> Figures:
    """On the start of Python's own help texts, which every installation has."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).cuda()
    text = "\n".join(topics[topic] for topic in sorted(topics))
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids.cuda()
    texts = tokens[0, : _TEXTS * _TEXT_TOKENS].view(_TEXTS, 1, _TEXT_TOKENS)

    def score(model: Any) -> float:
        return math.exp(statistics.mean(model(x, labels=x).loss.item() for x in texts))

    found = {"bf16": score(model)}
    for format in FORMATS:
        theirs, ours = map(score, _pair(model, format, None))
        found |= {f"{format} dequantised": theirs, format: ours}
    for format in FORMATS[1:]:
        found[f"{format} activations"] = score(_pair(model, format, format)[1])
    return found


def targets(figures: Figures) -> Iterator[Target]:
    for name, *_, least, tolerance in WORKLOADS:
        yield Target(name, ">=", least, figures.get(f"{name}: ratio"))
        yield Tolerance("  logits differ by", "<=", tolerance, figures.get(f"{name}: logits"))
    for format in FORMATS:
        ours, theirs = (figures.get(f"Perplexity: {format}{x}") for x in ("", " dequantised"))
        change = 100 * abs(ours / theirs - 1) if ours and theirs else None
        yield Tolerance(
            f"{format}: perplexity differs by, %", "<=", 100 * MOST_PERPLEXITY_CHANGE, change
        )


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.quantized_models", description=__doc__)
    parser.add_argument("--model", default=SCORED_MODEL, help="whose perplexity is measured")
    parser.add_argument("--out", type=Path, default=Path("bench-results/quantized-models.json"))
    args = parser.parse_args()
    if (device := current_gpu()) is None:
        parser.error("this needs a GPU")
    every = {workload.name: partial(measure, workload) for workload in WORKLOADS}
    every["Perplexity"] = partial(perplexities, args.model)
    return recording.measure_all(every, targets, device, args.out)


if __name__ == "__main__":
    sys.exit(main())
