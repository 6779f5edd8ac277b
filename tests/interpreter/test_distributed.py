"""Our kernels on two gloo ranks, in the interpreter. As a module, this is one rank."""

import copy
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import torch
from torch import distributed, nn

import triton_gemm as tg
from tests import interpreting
from tests.layers import eager_gated, eager_linear
from tests.support import run_python
from triton_gemm.dispatch import plans

RANKS = 2


def test_two_ranks(tmp_path):
    def rank(number):
        arguments = "-m", __name__, number, tmp_path / "rendezvous"
        return run_python(*arguments, interpret=True, CUDA_VISIBLE_DEVICES="").stdout.split()

    with ThreadPoolExecutor(RANKS) as pool:
        for passed in pool.map(rank, range(RANKS)):
            assert passed[-len(CHECKS) :] == [check.__name__ for check in CHECKS]


def two_models(convert=tg.convert):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 12), nn.GELU(), nn.Linear(12, 8))
    return convert(copy.deepcopy(model)), model


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def assert_same_training(parallel, plain, *, splits_data, switch=nullcontext):
    x = torch.randn(RANKS, 2, 4, 8)
    mine = x[distributed.get_rank()] if splits_data else x
    for _ in range(2):
        for model, data, block in ((parallel, mine, switch), (plain, x, nullcontext)):
            model.zero_grad()
            with block():
                model(data).square().mean().backward()
            torch.optim.SGD(model.parameters(), lr=0.5).step()
    for ours, theirs in zip(parallel.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(whole(ours.grad), theirs.grad)
    with torch.inference_mode():
        torch.testing.assert_close(parallel(x), plain(x))


def ddp(mesh):
    ours, theirs = two_models()
    assert_same_training(nn.parallel.DistributedDataParallel(ours), theirs, splits_data=True)


def fsdp2(mesh):
    from torch.distributed.fsdp import fully_shard

    ours, theirs = two_models()
    for module in (ours[0], ours[2], ours):
        fully_shard(module, mesh=mesh)
    assert_same_training(ours, theirs, splits_data=True)


def columns_then_rows(model, mesh):
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    return parallel.parallelize_module(model, mesh, plan)


def tensor_parallel(mesh):
    from torch.distributed.tensor.debug import CommDebugMode

    ours, theirs = two_models()
    assert_same_training(columns_then_rows(ours, mesh), theirs, splits_data=False)
    sides = {frozenset((plan.problem.n, plan.problem.k)) for plan in plans.held()}
    assert not any(12 in pair for pair in sides)  # each rank multiplied its half
    with CommDebugMode() as communication:
        ours(torch.randn(4, 8)).sum().backward()
    assert communication.get_total_counts() == 1


def unmodified_models_under_enable(mesh):
    from torch.distributed.fsdp import fully_shard

    for parallelise, splits_data in (
        (nn.parallel.DistributedDataParallel, True),
        (lambda model: fully_shard(model, mesh=mesh), True),
        (lambda model: columns_then_rows(model, mesh), False),
    ):
        assert_same_training(*two_models(parallelise), splits_data=splits_data, switch=tg.enable)
        assert (tg.summary().taken, tg.summary().left) == (5, 0)


def converted_afterwards_and_compiled(mesh):
    _, theirs = two_models()
    ours = tg.convert(columns_then_rows(copy.deepcopy(theirs), mesh))
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    x = torch.randn(2, 4, 8)
    for model in (compiled, theirs):
        model(x).square().mean().backward()
    torch.testing.assert_close(whole(ours[0].weight.grad), theirs[0].weight.grad)


def epilogues_wait_for_whole_sums(mesh):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    torch.manual_seed(0)
    x, gate, up, bias = (torch.randn(s, requires_grad=True) for s in ((4, 8), (6, 8), (6, 8), (6,)))

    def outcome(linear, gated, x, gate, up, bias):
        hidden = gated(x, gate, up, bias)
        result = linear(x, gate, bias, activation="gelu") + linear(x, up, bias, residual=hidden)
        return [whole(t) for t in (result, *torch.autograd.grad(result.sum(), (x, gate, up, bias)))]

    expected = outcome(eager_linear, eager_gated, x, gate, up, bias)
    for of_x, of_weights in (
        (Shard(1), Shard(1)),
        (Replicate(), Shard(0)),
        (Shard(0), Replicate()),
    ):
        placed = zip((x, gate, up, bias), (of_x, of_weights, of_weights, Replicate()), strict=True)
        split = [distribute_tensor(tensor, mesh, [placement]) for tensor, placement in placed]
        found = outcome(tg.linear, tg.gated_linear, *split)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


CHECKS = [
    ddp,
    fsdp2,
    tensor_parallel,
    unmodified_models_under_enable,
    converted_afterwards_and_compiled,
    epilogues_wait_for_whole_sums,
]

if __name__ == "__main__":
    from datetime import timedelta

    from torch.distributed.device_mesh import init_device_mesh

    interpreting.speed_up()
    distributed.init_process_group(
        "gloo", f"file://{sys.argv[2]}", timedelta(seconds=120), RANKS, int(sys.argv[1])
    )
    mesh = init_device_mesh("cpu", (RANKS,))
    for check in CHECKS:
        plans.drop()
        check(mesh)
        assert plans._plans, "our kernels did not run"
        print(check.__name__)
    distributed.destroy_process_group()
