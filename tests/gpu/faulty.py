"""A kernel family whose configs write nothing, write too little, fault or hang."""

import operator

import triton
import triton.language as tl

from triton_gemm import kernels
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.family import Family
from triton_gemm.kernels.launch import Constant, Launch, Pointer
from triton_gemm.kernels.resources import ResourceUsage
from triton_gemm.tuning import cost_model, search
from triton_gemm.tuning.formula import Weights

IDLE, ZEROS, FAULT, HANG = (Config("faulty", 64, 64, 64, 4, 1, (("mode", i),)) for i in range(4))


@triton.jit
def misbehave(out, mode: tl.constexpr):
    if mode == 1:
        tl.store(out + tl.program_id(0), 0.0)
    elif mode == 2:
        tl.store(out + 2**40, 0.0)
    elif mode == 3:
        while tl.load(out, volatile=True) != 1.0:  # it holds NaN
            pass


class FaultyFamily(Family):
    name = "faulty"

    def __init__(self, *configs):
        self.configs = list(configs)

    def refusal(self, problem, device):
        return None

    def space(self, problem, device):
        return self.configs

    def shared_bytes(self, problem, device, config):
        return 0

    def usage(self, problem, device, config):
        return ResourceUsage("faulty", resident=1, prefetched=9, feed=0, loads=0, stores=0)

    def launches(self, problem, device, config):
        out = Pointer("out", problem.out.dtype, True)
        arguments = {"out": out, "mode": Constant(config.option("mode"))}
        return [Launch(misbehave, problem.m * problem.n, arguments, 4, 1)]


def install(set_item, *configs):
    """Add the family, with weights by which the model expects it to win."""
    set_item(kernels.FAMILIES, "faulty", FaultyFamily(*configs))
    set_item(cost_model.fitted_weights(), "faulty", Weights(1.5, *[1e-6] * (len(Weights()) - 1)))


def search_with_fault_and_hang(*args, **options):
    install(operator.setitem, FAULT, HANG)
    return search.search(*args, **options)
