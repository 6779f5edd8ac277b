"""The fast start of a trained layer that saves its pre-activations.

Its plan is that of a call with more tensors, so routing's lookup misses it. This allocates those
first and looks again. As there, finding a plan stands for all of the checks.
"""

from torch import Tensor

from triton_gemm import dispatch
from triton_gemm.core.call import LAYERS, Call
from triton_gemm.dispatch import plans
from triton_gemm.epilogues import builtin
from triton_gemm.ops import library


def repeat(call: Call) -> Tensor | None:
    """The result, with its history. None if the call must go the long way."""
    epilogue, (x, weight) = call.epilogue, call.tensors[:2]
    if call.op not in LAYERS or not builtin.saves_preactivations(epilogue):
        return None
    *rows, depth = x.shape
    if weight.shape[1:] != (depth,):
        return None
    saving = builtin.saving(epilogue)
    outputs = x.new_empty((len(saving.outputs), *rows, weight.shape[0]))
    whole = call._replace(tensors=call.tensors + outputs.unbind(), epilogue=saving)
    if (plan := plans.find(whole)) is None:
        return None

    def compute(call: Call, _: plans.Plan | None) -> library.Results:
        if call.epilogue is not saving:  # only the residual needs a gradient
            return library.compute(call)
        return dispatch.multiply(whole, plan), outputs

    return library.operator_for(call).track(call, compute, plan)[0]
