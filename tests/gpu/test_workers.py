"""The compile workers, beside a real program. `tests/unit/test_workers.py` has their faults."""

from tests.support import run_python

PROGRAM = """
import os, pathlib, torch, triton_gemm as tg
from tests.support import assert_exact, integers
from tests.workers import wait_until
from triton_gemm import kernels
from triton_gemm.core.call import Call
from triton_gemm.dispatch import planning
from triton_gemm.runtime import compiler

x, weight = integers(1024, 512).requires_grad_(), integers(1024, 512).requires_grad_()
graph = torch.cuda.CUDAGraph()
with torch.no_grad(), torch.cuda.graph(graph):  # the first miss, which starts the server
    captured = tg.linear(x[:40], weight)
graph.replay()
assert_exact(captured, x[:40].detach(), weight.detach().T)

def is_built(a, b):
    problem, device = planning.examine(Call((a, b)))[:2]
    config = tg.explain(tg.matmul, a, b).config
    return all(compiler.cached(each, device) for each in kernels.launches(problem, device, config))

tg.linear(x[:48], weight)  # a new plan, which needs gradients
gradient = integers(1024, 1024)
later = (x, weight.T), (gradient, weight), (gradient.T, x)
wait_until(lambda: all(is_built(a.detach(), b.detach()) for a, b in later))
compiler.on_a_miss[:] = [lambda: os._exit(3)]
tg.linear(x, weight).backward(gradient)
assert_exact(x.grad, gradient, weight.detach())
"""


def test_a_first_call_leads_to_other_lengths_and_gradients_even_in_a_capture(tmp_path):
    variables = {"TRITON_GEMM_WORKERS": "4", "TRITON_CACHE_DIR": str(tmp_path / "cache")}
    run_python("-c", PROGRAM, **variables)
