"""Forward and backward with fused epilogues and the fused loss, in bf16 and untuned."""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, bfloat16
from torch.nn import functional

import triton_gemm as tg
from bench import programs, recording
from bench.racing import Figures, race, relative_error, wall_seconds
from bench.targets import Target, none_wrong
from triton_gemm.core.device import current_gpu

TOKENS, MANY_TOKENS = 8192, 65536
_GIB = 2**30
_SAMPLE_SECONDS, _FEWEST_STEPS, _ROUNDS = 0.03, 3, 8
_MOST_UNREDUCED = 4 / 3  # the time of `reduction="none"` over that of `"mean"`
_ERROR = "  gradients' error over eager's"
# A gradient is wrong at this many times eager's error. Rounding alone can miss the target of 1.
_WRONG_ERROR = 2
RIVALS = ("eager", "`torch.compile`", "Liger")

Step = Callable[[], Sequence[Tensor]]


class Head(NamedTuple):
    width: int
    vocabulary: int
    targets: tuple[float, float]  # against the first two rivals
    most_gib: float

    @property
    def name(self) -> str:
        return f"{TOKENS}x{self.width}x{self.vocabulary}"


HEADS = [Head(4096, 128256, (1.4, 0.98), 2.5), Head(896, 151936, (2.3, 1.05), 1.0)]


def _random(*shape: int, scale: float = 1) -> Tensor:
    return (torch.randn(shape, device="cuda") * scale).bfloat16().requires_grad_()


def _weight(rows: int, cols: int) -> Tensor:
    return _random(rows, cols, scale=cols**-0.5)


def _race(theirs: Step, ours: Step, seconds: float) -> Figures:
    """A sample is several steps, so that the host runs ahead of the GPU as it does in training."""
    for step in (theirs, ours, theirs, ours):
        step()
    count = max(_FEWEST_STEPS, round(_SAMPLE_SECONDS / wall_seconds(ours)))

    def sample(step: Step) -> None:
        for _ in range(count):
            step()

    steps = partial(sample, theirs), partial(sample, ours)
    return race(lambda who, _: wall_seconds(steps[who]) / count, seconds, _ROUNDS)


def _gib(step: Step) -> float:
    """The most that a step allocates, with its results."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    step()
    return (torch.cuda.max_memory_allocated() - before) / _GIB


def _replaying(step: Step) -> Step:
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step()

    def replay() -> Sequence[Tensor]:
        graph.replay()
        return results

    return replay


def _mlp(
    tensors: list[Tensor], theirs: Any, ours: Any, seconds: float, *, graphs: bool = False
) -> Figures:
    gradient, wide = torch.randn_like(tensors[0]), [x.detach().float() for x in tensors]

    def step(mlp: Any, tensors: list[Tensor] = tensors) -> Sequence[Tensor]:
        return torch.autograd.grad(mlp(*tensors), tensors, gradient)

    exact = step(theirs, [x.requires_grad_() for x in wide])
    error = relative_error(step(ours), exact) / relative_error(step(theirs), exact)
    steps = [_replaying(x) if graphs else x for x in (partial(step, theirs), partial(step, ours))]
    return _race(steps[0], steps[1], seconds) | {"gradient error": error}


def gelu_mlp(
    layer: Callable[..., Tensor] | None, images: int, graphs: bool, seconds: float
) -> Figures:
    def theirs(x: Tensor, up: Tensor, up_bias: Tensor, *down: Tensor) -> Tensor:
        return functional.linear(functional.gelu(functional.linear(x, up, up_bias)), *down)

    def ours(x: Tensor, up: Tensor, up_bias: Tensor, down: Tensor, bias: Tensor) -> Tensor:
        if layer:
            return tg.linear(layer(x, up.T, up_bias), down, bias)
        return tg.linear(tg.linear(x, up, up_bias, activation="gelu"), down, bias)

    weights = _weight(3072, 768), _random(3072), _weight(768, 3072), _random(768)
    return _mlp([_random(images, 197, 768), *weights], theirs, ours, seconds, graphs=graphs)


def gated_mlp(seconds: float) -> Figures:
    def theirs(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
        hidden = functional.silu(functional.linear(x, gate)) * functional.linear(x, up)
        return functional.linear(hidden, down)

    def ours(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
        return tg.linear(tg.gated_linear(x, gate, up), down)

    weights = _weight(8192, 2048), _weight(8192, 2048), _weight(2048, 8192)
    return _mlp([_random(2, 2048, 2048), *weights], theirs, ours, seconds)


def llama_step(seconds: float) -> Figures:
    """With `gated_linear` and the fused loss. A step includes fused AdamW."""
    with torch.device("cuda"):
        model = programs.llama()
        text = torch.randint(model.config.vocab_size, (2, 2048))

    def mlp(x: Tensor, *, own: Any) -> Tensor:
        hidden = tg.gated_linear(x, own.gate_proj.weight, own.up_proj.weight)
        return tg.linear(hidden, own.down_proj.weight)

    def theirs() -> Tensor:
        for layer in model.model.layers:
            vars(layer.mlp).pop("forward", None)
        return model(text, labels=text, use_cache=False).loss

    def ours() -> Tensor:
        for layer in model.model.layers:
            layer.mlp.forward = partial(mlp, own=layer.mlp)
        hidden = model.model(text, use_cache=False).last_hidden_state
        return tg.linear_cross_entropy(hidden[:, :-1], model.lm_head.weight, text[:, 1:])

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step(loss: Callable[[], Tensor]) -> Sequence[Tensor]:
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()
        return ()

    def gradients(loss: Callable[[], Tensor]) -> Sequence[Tensor]:
        return torch.autograd.grad(loss(), list(model.parameters()))

    model.float()
    exact = gradients(theirs)
    for parameter in model.parameters():  # the rotary embedding's buffer stays in float32
        parameter.data = parameter.data.bfloat16()
    error = relative_error(gradients(ours), exact) / relative_error(gradients(theirs), exact)
    del exact
    return _race(partial(step, theirs), partial(step, ours), seconds) | {"gradient error": error}


_users_gelu = tg.fuse(lambda product, bias: functional.gelu(product + bias))
STEPS: dict[str, tuple[Callable[[float], Figures], float]] = {
    **{
        f"{name}, {images} images{', in a CUDA graph' * graphs}": (
            partial(gelu_mlp, layer, images, graphs),
            1.08,
        )
        for name, layer in (
            ("ViT-B's GELU MLP", None),
            ("ViT-B's MLP with `@tg.fuse`", _users_gelu),
        )
        for images, graphs in ((256, False), (64, True), (64, False))
    },
    "Llama-1B's gated MLP": (gated_mlp, 1.08),
    "A Llama-1B step with the loss and the MLPs fused": (llama_step, 1.2),
}


def _eager_loss(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """As transformers computes it."""
    return functional.cross_entropy(functional.linear(x, weight).float(), target)


def _unreduced(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return tg.linear_cross_entropy(x, weight, target, reduction="none").mean()


def _rivals() -> dict[str, Callable[..., Tensor]]:
    found: list[Any] = [_eager_loss, torch.compile(_eager_loss, dynamic=False)]
    if find_spec("liger_kernel"):
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        liger = LigerFusedLinearCrossEntropyLoss()
        found.append(lambda x, weight, target: liger(weight, x, target))
    return dict(zip(RIVALS, found, strict=False))


def _loss_step(loss: Callable[..., Tensor], x: Tensor, weight: Tensor, target: Tensor) -> Step:
    def step() -> Sequence[Tensor]:
        found = loss(x, weight, target)
        return found.detach(), *torch.autograd.grad(found, (x, weight))

    return step


def _head(head: Head, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    """Low classes are far the commonest, as in text."""
    target = (head.vocabulary ** torch.rand(tokens, device="cuda")).long() - 1
    return _random(tokens, head.width), _weight(head.vocabulary, head.width), target


def _errors(x: Tensor, weight: Tensor, target: Tensor) -> Figures:
    """Ours over eager torch's, each against float64."""
    wide = [t.detach().double().requires_grad_() for t in (x, weight)]
    loss = x.new_zeros((), dtype=torch.float64)
    for rows in torch.arange(len(x), device="cuda").chunk(8):
        logits = functional.linear(wide[0][rows], wide[1])
        part = functional.cross_entropy(logits, target[rows], reduction="sum") / len(x)
        part.backward()
        loss += part.detach()
    exact: Any = loss, wide[0].grad, wide[1].grad
    theirs, ours = (
        [
            (t - true).norm().item()
            for t, true in zip(_loss_step(f, x, weight, target)(), exact, strict=True)
        ]
        for f in (_eager_loss, tg.linear_cross_entropy)
    )
    return {"loss error": ours[0] / loss.item(), "eager's loss error": theirs[0] / loss.item()} | {
        "gradient error": max(ours[i] / theirs[i] for i in (1, 2))
    }


def measure_head(head: Head, seconds: float) -> Figures:
    tensors = _head(head, TOKENS)
    ours = _loss_step(tg.linear_cross_entropy, *tensors)
    figures: Figures = {}
    for name, loss in _rivals().items():
        found = _race(theirs := _loss_step(loss, *tensors), ours, seconds * (name != RIVALS[2]))
        figures |= {f"{name} ms": found["torch ms"], f"{name} ratio": found["ratio"]}
        figures |= {f"{name} GiB": _gib(theirs)}
    found = _race(unreduced := _loss_step(_unreduced, *tensors), ours, seconds)
    figures |= {"ours ms": found["ours ms"], "ours GiB": _gib(ours)}
    figures |= {
        "none ms": found["torch ms"],
        "none ratio": found["ratio"],
        "none GiB": _gib(unreduced),
    }
    figures |= _errors(*tensors)

    many = _loss_step(tg.linear_cross_entropy, *_head(head, MANY_TOKENS))
    of_input = MANY_TOKENS * head.width * bfloat16.itemsize / _GIB
    return figures | {"many GiB": _gib(many) - of_input, "many ms": 1000 * wall_seconds(many)}


def targets(figures: Figures) -> Iterator[Target]:
    for name, (_, least) in STEPS.items():
        yield Target(name, ">=", least, figures.get(f"{name}: ratio"))
        yield Target(_ERROR, "<=", 1, figures.get(f"{name}: gradient error"))
    for head in HEADS:
        own = {name.removeprefix(f"{head.name}: "): x for name, x in figures.items()}
        for rival, least in zip(RIVALS, head.targets, strict=False):
            yield Target(
                f"The loss at {head.name}, against {rival}", ">=", least, own.get(f"{rival} ratio")
            )
        yield Target("  GiB", "<=", head.most_gib, own.get("ours GiB"))
        yield Target(f"  GiB with {MANY_TOKENS:,} tokens", "<=", head.most_gib, own.get("many GiB"))
        yield Target('  time with "none"', "<=", _MOST_UNREDUCED, own.get("none ratio"))
        yield Target(_ERROR, "<=", 1, own.get("gradient error"))
    errors = [x for name, x in figures.items() if name.endswith(": gradient error")]
    yield none_wrong(not x < _WRONG_ERROR for x in errors)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.training", description=__doc__)
    parser.add_argument("--only", action="append", metavar="TEXT", help="names that contain it")
    parser.add_argument("--seconds", type=float, default=0.8, help="for each race")
    parser.add_argument("--out", type=Path, default=Path("bench-results/training.json"))
    args = parser.parse_args()
    if (device := current_gpu()) is None:
        parser.error("this needs a GPU")
    every = {name: partial(measure, args.seconds) for name, (measure, _) in STEPS.items()}
    every |= {head.name: partial(measure_head, head, args.seconds) for head in HEADS}
    return recording.measure_all(
        recording.chosen(every, args.only, parser), targets, device, args.out
    )


if __name__ == "__main__":
    sys.exit(main())
