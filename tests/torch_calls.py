"""Seeded calls of torch's product operators: usual ones, odd ones, and some that are errors."""

import random
from typing import Any, NamedTuple

import torch

from tests.support import DEVICE, FLOATS

aten = torch.ops.aten
FP8 = [torch.float8_e4m3fn] * 3 + [torch.float8_e5m2]


class Drawn(NamedTuple):
    operator: Any
    args: tuple
    kwargs: dict

    def __call__(self):
        return self.operator(*self.args, **self.kwargs)

    def __repr__(self):
        def show(x):
            if not torch.is_tensor(x):
                return repr(x)
            return f"{x.dtype}{list(x.shape)}{list(x.stride())}+{x.storage_offset()}"

        named = [f"{name}={show(x)}" for name, x in self.kwargs.items()]
        return f"{self.operator}({', '.join([*map(show, self.args), *named])})"


class Draw(random.Random):
    """The same seed gives an equal call, on tensors of its own."""

    def __init__(self, seed, oddness=0.1):
        super().__init__(seed)
        self.oddness = oddness

    def rarely(self, usual, *others):
        return self.choice(others) if self.random() < self.oddness else usual

    def side(self, unit=1):
        return self.rarely(unit * self.randint(1, 24 // min(unit, 6)), 0, 1, 1, 8, 17)

    def tensor(self, shape, dtype, layout=None, *, keeps_shape=False):
        dtype = self.rarely(dtype, *[dtype] * 4, torch.float32, torch.bfloat16, torch.int32)
        odd = self.rarely(shape, *[shape] * 5, (*shape, 1), shape[1:], (2, *shape[1:]))
        shape = list(shape if keeps_shape else odd)
        layout = self.rarely(layout or self.choice("nt"), *"ntpsbo")
        transposed = layout == "t" and len(shape) > 1
        stored = [*shape[:-2], shape[-1], shape[-2]] if transposed else shape
        count = 4 * (torch.Size(shape).numel() + 16) * (1 + 8 * (layout == "p"))
        generator = torch.Generator().manual_seed(self.getrandbits(32))
        memory = torch.randint(-2, 3, (count,), generator=generator).to(DEVICE).to(dtype)
        strides = list(torch.empty(stored, device="meta").stride())
        if layout == "p" and len(shape) > 1:  # padded rows
            strides = list(torch.empty(*stored[:-1], stored[-1] + 8, device="meta").stride())
        elif layout == "s":  # every other element
            strides = [2 * step for step in strides]
        elif layout == "b" and shape:  # broadcast
            strides[self.randrange(len(shape))] = 0
        x = memory.as_strided(stored, strides, int(layout == "o"))
        return x.mT if transposed else x

    def out(self, shape, dtype):
        return self.rarely(self.tensor(shape, dtype), torch.empty(0, dtype=dtype, device=DEVICE))

    def dense(self):
        name = self.choice(["mm", "bmm", "addmm", "baddbmm", "addmv", "_addmm_activation"])
        dtype, (m, n, k) = self.choice(FLOATS), (self.side() for _ in "mnk")
        batch = (self.rarely(3, 0, 1),) * name.endswith("bmm")
        shape = (m,) if name == "addmv" else (*batch, m, n)
        b_shape = (k,) if name == "addmv" else (*batch, k, n)
        args, kwargs = [self.tensor((*batch, m, k), dtype), self.tensor(b_shape, dtype)], {}
        packet = getattr(aten, name)
        overload = self.choice([*packet.overloads(), *["in place"] * hasattr(aten, f"{name}_")])
        result = self.choice([torch.float32, dtype]) if "dtype" in overload else dtype
        if "add" in name:
            broadcast = self.choice([shape, shape, shape[-1:], (), (*shape[:-1], 1)])
            whole = overload == "in place" and self.rarely(True, False)
            args.insert(0, self.tensor(shape if whole else broadcast, self.choice([dtype, result])))
            for scalar in self.sample(["alpha", "beta"], self.randint(0, 2)):
                kwargs[scalar] = self.rarely(self.choice([0, 1, 2, -0.5]), True, 1e39, 1j, 1e-50)
        if name == "_addmm_activation":
            kwargs["use_gelu"] = self.random() < 0.5
        args += [result] * ("dtype" in overload)
        if "out" in overload:
            kwargs["out"] = self.rarely(self.out(shape, result), args[0], args[1])
        operator = getattr(aten, f"{name}_").default if overload == "in place" else None
        return Drawn(operator or getattr(packet, overload), tuple(args), kwargs)

    def int8(self):
        m, n, k = self.side() + 12, *(self.side(self.choice([8, 16, 16])) for _ in "nk")
        args = self.tensor((m, k), torch.int8, "n"), self.tensor((k, n), torch.int8)
        if self.random() < 0.7:
            return Drawn(aten._int_mm.default, args, {})
        return Drawn(aten._int_mm.out, args, {"out": self.out((m, n), torch.int32)})

    def scaled(self):
        m, n, k = self.side(), self.side(16), self.side(16)
        a, b = (
            self.tensor((m, k), self.choice(FP8), "n"),
            self.tensor((k, n), self.choice(FP8), "t"),
        )
        shapes = self.choice([((), ()), ((1,), (1,)), ((1, 1), (1, 1)), ((m, 1), (1, n))] * 2)
        scales = [self.tensor(shape, torch.float32, "n") for shape in shapes]
        dtype = self.rarely(self.choice([torch.bfloat16, *FLOATS[:3]]), None, FP8[0])
        kwargs = {"out_dtype": dtype, "use_fast_accum": self.random() < 0.5}
        if self.random() < 0.4:
            kwargs["bias"] = self.tensor((n,), dtype or torch.bfloat16)
        if self.random() < 0.3:
            kwargs["out"] = self.out((m, n), dtype or torch.bfloat16)
        operator = aten._scaled_mm.out if "out" in kwargs else aten._scaled_mm.default
        return Drawn(operator, (a, b, *scales), kwargs)

    def grouped(self):
        """torch's kernel ends the CUDA context unless groups are multiples of 8, and fit."""
        ends = torch.tensor([8, 8, 24, 32], dtype=self.rarely(torch.int32, torch.int64))
        dtype, sides = self.choice([torch.bfloat16] * 2 + FLOATS), [self.side(8) or 8 for _ in "nk"]
        shapes = self.choice([((32, sides[0]), (4, *sides)), ((sides[0], 32), (32, sides[1]))])
        tensors = [self.tensor(shape, dtype, keeps_shape=True) for shape in shapes]
        return Drawn(aten._grouped_mm.default, (*tensors, ends.to(DEVICE)), {})


KINDS = ["dense", "int8", "scaled", "grouped"]
