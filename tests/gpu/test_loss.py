"""`tg.linear_cross_entropy` at real sizes, and its epilogues in each binary."""

import pytest
import torch

import triton_gemm as tg
from tests.losses import assert_as_close_as_torch, layer, ours, outcome, run_in_each_design
from triton_gemm.loss import logits


@pytest.fixture
def three_chunks(monkeypatch):
    monkeypatch.setattr(logits, "CHUNK_BYTES", 2 * 50304 * 768)


@pytest.mark.parametrize("kernel", ["cluster", "pointer"])
@pytest.mark.parametrize("step", ["exponentials", "gradient", "adding", "rounding"])
def test_each_product_in_every_design(step, kernel):
    for sizes in [(301, 448, 200), (2501, 4160, 136)]:
        run_in_each_design(step, kernel, *sizes)


@pytest.mark.usefixtures("three_chunks")
@pytest.mark.parametrize(
    ("dtype", "spread", "options"),
    [
        (torch.bfloat16, 1, {}),
        (torch.bfloat16, 60, {"reduction": "sum"}),
        (torch.bfloat16, 4, {"softcap": 30.0, "temperature": 0.6}),
        (torch.bfloat16, 2, {"reduction": "none", "label_smoothing": 0.1}),
        (torch.float16, 2, {"reduction": "sum"}),
    ],
)
def test_gpt2s_head_is_as_close_to_float64_as_torch(dtype, spread, options):
    tensors = layer(2001, 50257, 768, dtype, spread=spread, bias=len(options) > 1)
    found = assert_as_close_as_torch(tensors, slack=1.2 if tensors[2] is not None else 1, **options)
    torch.testing.assert_close(outcome(ours, tensors, **options), found, rtol=0, atol=0)


@pytest.mark.usefixtures("three_chunks")
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_it_never_waits_for_the_gpu_and_replays_in_a_graph(reduction):
    x, weight, _, target = layer(2001, 50257, 768)

    def step():
        loss = tg.linear_cross_entropy(x, weight, target, reduction=reduction)
        return loss.detach(), *torch.autograd.grad(loss.sum() / 3, (x, weight))

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda.synchronize()
        step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            captured = step()
        target.copy_(target.flip(0))
        graph.replay()
        torch.cuda.set_sync_debug_mode("error")
        try:
            expected = step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        torch.testing.assert_close(captured, expected, rtol=0, atol=0)


@pytest.mark.usefixtures("three_chunks")
def test_memory_is_the_float32_sums_and_one_chunk_and_backward_copies_nothing():
    tensors = layer(4000, 50257, 768)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    (0.3 * ours(*tensors)).backward()
    peak = torch.cuda.max_memory_allocated() - before
    assert peak < 1.15 * (4 * tensors[1].numel() + logits.CHUNK_BYTES + tensors[0].nbytes)
    assert tensors[1].grad.untyped_storage().nbytes() == tensors[1].nbytes


@pytest.mark.usefixtures("three_chunks")
def test_under_inductor():
    tensors = layer(2001, 50257, 768)
    found = outcome(torch.compile(ours, fullgraph=True), tensors, 0.3)
    torch.testing.assert_close(found, outcome(ours, tensors, 0.3))


def test_a_tokens_loss_does_not_depend_on_its_batch():
    x, weight, _, target = layer(2001, 50257, 768, spread=3)
    with torch.no_grad(), tg.batch_invariant():
        whole = ours(x, weight, None, target, reduction="none")
        for rows in (slice(3, 4), slice(100, 117), slice(700, 1500)):
            assert torch.equal(
                whole[rows], ours(x[rows], weight, None, target[rows], reduction="none")
            )
