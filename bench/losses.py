"""Trains a small GPT-2 on real text, with and without `tg.enable()`, and compares the losses.

Training amplifies any change in the last bits. The yardstick is therefore torch itself, on the same
model and batches with their elements in reverse order, which changes only the order of its sums.
"""

import copy
from pydoc_data.topics import topics  # Python's own manual, which every installation has
from typing import Any

import torch

import triton_gemm as tg
from bench.programs import language_model

TRAININGS = {"Losses in float32": False, "Losses under bf16 autocast": True}
STEPS, _BATCH, _LENGTH, _WIDTH, _WARM_UP = 300, 16, 256, 512, 50


def compare(*, autocast: bool) -> dict[str, float]:
    """A difference is the mean, over all steps, of the distance from torch's own loss."""
    torch.manual_seed(0)
    text = torch.tensor(list("".join(topics.values()).encode()))
    starts = torch.randint(len(text) - _LENGTH, (STEPS, _BATCH, 1))
    batches = text[starts + torch.arange(_LENGTH)].cuda()
    model = language_model(
        "gpt2", torch.float32, n_layer=2, n_embd=_WIDTH, n_head=8, vocab_size=256,
        bos_token_id=0, eos_token_id=0, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0,
    ).cuda()  # fmt: skip

    plain, mirrored = _train(model, batches, autocast), _mirrored(model)
    others = (model, batches.flip(1)), (mirrored, batches), (mirrored, batches.flip(1))
    reordered = [(_train(*each, autocast) - plain).abs().mean().item() for each in others]
    with tg.enable():
        ours = _train(model, batches, autocast)
    return {
        "first loss": ours[0].item(),
        "last loss": ours[-1].item(),
        "torch's last loss": plain[-1].item(),
        "ours": (ours - plain).abs().mean().item(),
        "torch's nearest": min(reordered),
        "torch's farthest": max(reordered),
        "taken": tg.summary().taken,
        "left": tg.summary().left,
    }


def _train(model: Any, batches: torch.Tensor, autocast: bool) -> torch.Tensor:
    model, losses = copy.deepcopy(model).train(), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1 / _WARM_UP, total_iters=_WARM_UP)
    for batch in batches:
        with torch.autocast(batch.device.type, torch.bfloat16, enabled=autocast):
            loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.detach())
    return torch.stack(losses).double()


@torch.no_grad()
def _mirrored(model: Any) -> Any:
    """The same function, with the features of every layer in reverse order."""
    model = copy.deepcopy(model)
    for name, x in model.named_parameters():
        is_embedding = name.endswith(("wte.weight", "wpe.weight"))
        flipped = x.flip(-1) if is_embedding else x.flip(list(range(x.dim())))
        if "c_attn" in name:  # queries, keys and values keep their places
            flipped = flipped.unflatten(-1, (3, _WIDTH)).flip(-2).flatten(-2)
        x.copy_(flipped)
    return model
