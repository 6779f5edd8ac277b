"""Unmodified programs, with random weights. They need transformers, timm and peft."""

import random
from collections.abc import Callable
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor, bfloat16, float32, nn

from bench import draws


class Work(NamedTuple):
    step: Callable[[int], object]  # takes the round's number
    results: Callable[[], list[Tensor]]  # the same at each call, until the next step
    inputs: int = 1  # of different sizes, which the rounds take in turn


class Program(NamedTuple):
    name: str
    build: Callable[[], Work]  # with the GPU as the default device
    target: float  # torch's time over ours
    tolerance: float  # of the results' difference from torch's, in norm


def _inference(model: nn.Module, x: Tensor, *, autocast: bool = False) -> Work:
    model.eval()

    @torch.no_grad()
    def results() -> list[Tensor]:
        with torch.autocast("cuda", bfloat16, enabled=autocast):
            return [model(x)]

    return Work(lambda _: results(), results)


def _training(model: nn.Module, loss: Callable[[], Tensor], *, autocast: bool = False) -> Work:
    trained = [x for x in model.train().parameters() if x.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-5, fused=True)

    def forward() -> Tensor:
        with torch.autocast("cuda", bfloat16, enabled=autocast):
            return loss()

    def step(_: int) -> None:
        forward().backward()
        optimizer.step()
        optimizer.zero_grad()

    def gradients() -> list[Tensor]:
        torch.manual_seed(0)  # for dropout
        return list(torch.autograd.grad(forward(), trained))

    return Work(step, gradients)


def language_model(kind: str, dtype: torch.dtype, **config: Any) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **config), dtype=dtype)


def _on_text(model: Any, batch: int, length: int, *, autocast: bool = False) -> Work:
    text = torch.randint(model.config.vocab_size, (batch, length))
    return _training(
        model, lambda: model(text, labels=text, use_cache=False).loss, autocast=autocast
    )


def _gpt2(layers: int, *, autocast: bool = False) -> Work:
    return _on_text(language_model("gpt2", float32, n_layer=layers), 8, 1024, autocast=autocast)


def _vit(batch: int, *, trains: bool, autocast: bool) -> Work:
    import timm

    model, images = timm.create_model("vit_base_patch16_224"), torch.randn(batch, 3, 224, 224)
    if not trains:
        return _inference(model, images, autocast=autocast)
    labels = torch.randint(1000, (batch,))
    return _training(
        model, lambda: nn.functional.cross_entropy(model(images), labels), autocast=autocast
    )


def _encoder_layer() -> Work:
    layer = nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True)
    x, y = torch.randn(2, 16, 512, 1024)
    work = _training(layer, lambda: nn.functional.mse_loss(layer(x), y))
    # A last bit can flip ReLU's slope, so only the gradients of what follows it are continuous.
    follows = [name.startswith(("linear2", "norm2")) for name, _ in layer.named_parameters()]
    return work._replace(results=lambda: list(compress(work.results(), follows)))


def llama() -> Any:
    """Llama-3.2-1B."""
    return language_model(
        "llama", bfloat16, hidden_size=2048, intermediate_size=8192, num_hidden_layers=16,
        num_attention_heads=32, num_key_value_heads=8, vocab_size=128256, tie_word_embeddings=True,
    )  # fmt: skip


def _generation() -> Work:
    model, text, new = llama().eval(), torch.randint(128256, (1, 2048)), 32
    draw = random.Random(0)
    lengths = [draws.log_uniform(draw, 16, 2048) for _ in range(8)]

    def step(number: int) -> None:
        prompt = text[:, : lengths[number % len(lengths)]]
        model.generate(
            prompt, attention_mask=torch.ones_like(prompt), do_sample=False, pad_token_id=0,
            min_new_tokens=new, max_new_tokens=new,
        )  # fmt: skip

    @torch.no_grad()
    def logits() -> list[Tensor]:
        first = model(text[:, :300])
        return [first.logits, model(text[:, :1], past_key_values=first.past_key_values).logits]

    return Work(step, logits, len(lengths))


def _llama_training(*, compiled: bool) -> Work:
    model = llama()
    if compiled:
        for layer in model.model.layers:  # they share one graph, which is far quicker to compile
            layer.compile()
    return _on_text(model, 2, 2048)


def llama_with_adapters() -> Any:
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=16, target_modules="all-linear", init_lora_weights="gaussian")
    return get_peft_model(llama(), config)


def _lora() -> Work:
    return _on_text(llama_with_adapters(), 4, 512, autocast=True)


def _experts() -> Work:
    """Qwen3-30B-A3B, with two of its layers."""
    model = language_model(
        "qwen3_moe", bfloat16, hidden_size=2048, moe_intermediate_size=768, num_hidden_layers=2,
        num_attention_heads=32, num_key_value_heads=4, head_dim=128, num_experts=128,
        num_experts_per_tok=8, vocab_size=151936,
    )  # fmt: skip
    return _on_text(model, 2, 2048)


def _tiny_products(*batch: int) -> Work:
    a, b = torch.randn(2, *batch, 16, 16)
    return Work(lambda _: [a @ b for _ in range(1000)], lambda: [a @ b])


_FLOAT32, _BF16 = 1e-4, 2.0**-5
_ROUTED = 2.0**-2  # a last bit can send a token to another expert
_VIT_32 = partial(_vit, 64, autocast=False)
_VIT_16 = partial(_vit, autocast=True)

PROGRAMS = [
    Program("GPT-2, float32 training", partial(_gpt2, 12), 1.7, _FLOAT32),
    Program("GPT-2, autocast training", partial(_gpt2, 12, autocast=True), 1.3, _BF16),
    Program("GPT-2 of 4 layers, float32 training", partial(_gpt2, 4), 1.7, _FLOAT32),
    Program("GPT-2 of 4 layers, autocast training", partial(_gpt2, 4, autocast=True), 1.3, _BF16),
    Program("ViT-B, float32 inference", partial(_VIT_32, trains=False), 2.5, _FLOAT32),
    Program("ViT-B, float32 training", partial(_VIT_32, trains=True), 2.2, _FLOAT32),
    Program("`TransformerEncoderLayer`, float32 training", _encoder_layer, 1.8, _FLOAT32),
    Program("Llama-1B, bf16 `generate`", _generation, 1.07, _BF16),
    Program("Llama-1B, bf16 training", partial(_llama_training, compiled=False), 0.99, _BF16),
    Program("Llama-1B, compiled training", partial(_llama_training, compiled=True), 0.99, _BF16),
    Program("Llama-1B, LoRA under autocast", _lora, 0.99, _BF16),
    Program("ViT-B, autocast training", partial(_VIT_16, 64, trains=True), 0.99, _BF16),
    Program("ViT-B, autocast inference, batch 1", partial(_VIT_16, 1, trains=False), 0.99, _BF16),
    Program("Qwen3-MoE, bf16 training", _experts, 0.99, _ROUTED),
    Program("A loop of 16x16 `a @ b`", _tiny_products, 0.95, _FLOAT32),
    Program("A loop of 4x16x16 `a @ b`", partial(_tiny_products, 4), 0.95, _FLOAT32),
]  # fmt: skip
