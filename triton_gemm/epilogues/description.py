"""`Epilogue`, from which plan keys, kernel arguments and the float64 check are all derived."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, fields, replace
from typing import Any

from triton_gemm.epilogues.activations import ACTIVATIONS, IDENTITY, Activation

REDUCED_COLS = 64  # a row reduction has one value for each block of so many columns
OF_A_BLOCK = "cols", "inside"


@dataclass(frozen=True, eq=False, repr=False)
class Epilogue:
    """A pointwise function of a product, with named inputs and outputs. It holds no tensors.

    `function` runs in the kernel, and `reference` is the same in torch. Both take the product, then
    a's product with each of `weights`, then their other parameters, and last the activation. A
    parameter that is in neither `inputs` nor `scalars` is absent. Both return the result, and then
    the values for `outputs` and for `reductions`.

    If `function` has a parameter `cols`, it runs on one block of `REDUCED_COLS` columns at a time,
    and so may reduce along the rows. `cols` gets their indices. `inside` says which of them are in
    the result; the others hold junk.

    Make variants with `but`. Equal epilogues are then one object, which is quick to hash.
    """

    name: str
    function: Any  # a @triton.jit function
    reference: Callable[..., tuple[Any, ...]]
    weights: tuple[str, ...] = ()  # further matrices of b's shape; the kernels take one at most
    inputs: tuple[str, ...] = ()  # tensors that broadcast to the result
    scalars: tuple[str, ...] = ()  # numbers, whose values cost neither a compile nor a plan
    outputs: tuple[str, ...] = ()  # extra tensors to write, with the result's layout
    activation_name: str | None = None
    reductions: tuple[str, ...] = ()  # float32 tensors to write, contiguous, of shape (blocks, M)
    adds_to_out: bool = False  # the result is added to a float32 out, in L2 where a kernel can
    clocks: float = 0  # SM clocks for each result, beside the activation's, for the cost model
    owner: str = ""  # the public function that it is a step of; it is never recorded or tuned

    def but(self, **changes: Any) -> "Epilogue":
        variant = replace(self, **changes)
        key = variant.reference, id(variant.function), repr(variant)
        return _variants.setdefault(key, variant)

    @property
    def tensors(self) -> tuple[str, ...]:
        """In the order in which a call holds them."""
        return self.weights + self.inputs + self.outputs + self.reductions

    @property
    def is_by_blocks(self) -> bool:
        return OF_A_BLOCK[0] in self.function.arg_names

    @property
    def activation(self) -> Activation:
        return ACTIVATIONS[self.activation_name] if self.activation_name else IDENTITY

    def _settings(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)[3:]}

    def __repr__(self) -> str:
        return f"Epilogue({self.name}, {self._settings()})"

    def __reduce__(self) -> tuple[Any, ...]:
        """For the tuner's child process. A jit function cannot be pickled."""
        return _variant, (self.name, self.reference, self._settings())


_variants: dict[Hashable, Epilogue] = {}


def _variant(name: str, reference: Any, settings: dict[str, Any]) -> Epilogue:
    alike = (x for x in _variants.values() if (x.name, x.reference) == (name, reference))
    return next(alike).but(**settings)
