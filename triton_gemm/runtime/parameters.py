"""A plan's launches as the memory that the driver reads, so that a call only fills in addresses.

Every number has a word of 8 bytes, and the driver finds it through a table of pointers. Of a 32-bit
one it reads the low half. The table's entry for a TMA descriptor points at a tensor map instead.

Thousands of plans are kept, so each has few objects: the garbage collector must visit them all.
"""

import functools
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from ctypes import c_void_p
from typing import Any, NamedTuple

from triton.compiler import CompiledKernel

from triton_gemm.core.operand import SCRATCH
from triton_gemm.internals import triton_internals
from triton_gemm.kernels.launch import (
    COUNTERS,
    Argument,
    Descriptor,
    Launch,
    Multiple,
    Pointer,
    Scalar,
)
from triton_gemm.runtime import libcuda, tensor_maps
from triton_gemm.runtime.arguments import in_order

WORD_BYTES = 8
_UNUSED_POINTERS = 2  # every kernel ends with Triton's global and profiling scratch

# A call's addresses are these, then those of its tensors, and then its scalars' bits.
FIRST_ADDRESSES = ("stream", SCRATCH, COUNTERS, "out")
Addresses = list[int]


class Step(NamedTuple):
    """A launch, and where its parts start in a buffer: in bytes, for parameters in its table."""

    function: int
    pdl: bool
    config: int
    node: int
    parameters: int
    uses: int  # a bit for each of the call's addresses that it takes


class Template(NamedTuple):
    words: Any  # an array
    # For each of the call's addresses that is used: its place, and for each word that takes it, the
    # word, an offset and a descriptor's other fields. The collector ignores tuples of such values.
    patches: tuple[tuple[int, tuple[tuple[int, int, tensor_maps.Fields | None], ...]], ...]
    steps: tuple[Step, ...]
    addresses: int  # how many a call has

    @classmethod
    def of(
        cls, launches: Sequence[Launch], kernels: Sequence[CompiledKernel], names: tuple[str, ...]
    ) -> "Template | None":
        """None unless each kernel's PTX declares just the parameters that were laid out."""
        writer = _Writer(FIRST_ADDRESSES + names)
        for launch, kernel in zip(launches, kernels, strict=True):
            if writer.add_launch(launch, kernel) != _declared_sizes(kernel):
                return None
        patches = [
            (i, tuple([(word, writer.words[word], writer.descriptors.get(word)) for word in words]))
            for i, words in enumerate(writer.patches.values())
            if words
        ]
        return cls(writer.words, tuple(patches), _shared(tuple(writer.steps)), len(writer.patches))


class ParameterBuffer:
    """A copy of a template for one call at a time. A launch has read it when it returns."""

    __slots__ = (
        "_launches", "_maps", "_table", "_template", "_words",
        "addresses", "earlier_addresses", "moved", "start", "steps",
    )  # fmt: skip

    def __init__(self, template: Template) -> None:
        self._template, self._words = template, template.words[:]
        self.steps = template.steps
        self.start, count = self._words.buffer_info()
        self._table = array("q", range(self.start, self.start + count * WORD_BYTES, WORD_BYTES))
        self._launches: list[libcuda.LaunchArguments] = []
        for step in self.steps:
            config, table = self.start + step.config, self._table.buffer_info()[0] + step.parameters
            self._words[step.node // WORD_BYTES + libcuda.TABLE_WORD] = table
            self._launches.append((c_void_p(config), _handle(step.function), c_void_p(table), None))
        self._maps: dict[int, object] = {}  # keeps alive those that the table points at
        self.addresses: list[Any] = [None] * template.addresses
        self.earlier_addresses = self.addresses
        self.moved = 0  # a bit for each address in which those two differ

    def patched(self, addresses: Addresses) -> list[libcuda.LaunchArguments]:
        """Rewrites only what has moved since the last call. If it raises, drop the buffer."""
        before, moved = self.addresses, 0
        for i, words in self._template.patches:
            if (address := addresses[i]) != before[i]:
                moved |= 1 << i
                for word, offset, fields in words:
                    if fields is None:
                        self._words[word] = address + offset
                    else:
                        encoded = tensor_maps.encode(address + offset, fields)
                        self._maps[word], self._table[word] = encoded
        self.earlier_addresses, self.addresses, self.moved = before, addresses, moved
        return self._launches


class _Writer:
    def __init__(self, names: tuple[str, ...]) -> None:
        self.words = array("q")
        self.patches: dict[str, list[int]] = {name: [] for name in names}
        self.steps: list[Step] = []
        self.descriptors: dict[int, tensor_maps.Fields] = {}

    def add_launch(self, launch: Launch, kernel: CompiledKernel) -> list[int]:
        """Returns the bytes of each parameter."""
        metadata, words, config = kernel.metadata, self.words, len(self.words)
        threads = 32 * metadata.num_warps  # with those of every specialised warp
        geometry = launch.programs, threads, launch.shared_bytes or metadata.shared
        words.frombytes(libcuda.config(*geometry, launch.pdl, launch.cluster))
        self.patches["stream"].append(config + libcuda.STREAM_WORD)
        node = len(words)
        words.frombytes(libcuda.node(kernel.function, *geometry))
        starts = config * WORD_BYTES, node * WORD_BYTES, len(words) * WORD_BYTES
        sizes: list[int] = []
        layouts = iter(triton_internals.descriptor_layouts(kernel))
        self._add_arguments(in_order(launch), layouts, sizes)
        words.extend([0] * _UNUSED_POINTERS)
        if launch.programs:
            patched = enumerate(self.patches.values())
            uses = sum([1 << i for i, at in patched if at and at[-1] > config])
            self.steps.append(Step(kernel.function, launch.pdl, *starts, uses))
        return sizes + [8] * _UNUSED_POINTERS

    def _add_arguments(
        self, arguments: Iterable[Argument], layouts: Iterator[dict[str, Any]], sizes: list[int]
    ) -> None:
        words = self.words
        for argument in arguments:
            value = argument.value if isinstance(argument, Multiple) else argument
            if isinstance(value, int):
                words.append(value)
                sizes.append(4 if value < 2**31 else 8)
            elif isinstance(value, tuple):
                self._add_arguments(value, layouts, sizes)
            elif isinstance(value, (Pointer, Scalar)):
                name = value.tensor if isinstance(value, Pointer) else value.name
                self.patches[name].append(len(words))
                words.append(value.offset if isinstance(value, Pointer) else 0)
                sizes.append(8)
            # One that was not compiled to TMA is left out, and then the PTX does not match.
            elif isinstance(value, Descriptor) and (layout := next(layouts, None)):
                self.patches[value.tensor].append(len(words))
                self.descriptors[len(words)] = tensor_maps.fields_of(value, layout)
                words.extend((value.offset, *value.shape, *value.strides))
                sizes += [tensor_maps.BYTES, *[4] * len(value.shape), *[8] * len(value.strides)]


_shared = functools.lru_cache(maxsize=1024)(
    lambda steps: steps
)  # by plans that differ only in sizes
_handle = functools.cache(c_void_p)


@functools.cache
def _declared_sizes(kernel: CompiledKernel) -> list[int]:
    """None are known if Triton was told to keep only binaries."""
    entry = kernel.asm.get("ptx", "").partition(".entry")[2].partition(")")[0]
    declared = re.findall(r"\.param\s+(?:\.align \d+ )?\.[a-z](\d+)[^,\[]*(?:\[(\d+)\])?", entry)
    return [int(bits) // 8 * int(count or 1) for bits, count in declared]
