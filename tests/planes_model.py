"""The arithmetic of the `planes` kernels, in torch. The GPU tests hold the kernels to its bits."""

import math

import torch
import torch.nn.functional as F

HALVES, THIRDS, UNSPLIT = 2, 3, 0
RUN, STEP, INSTRUCTION = 512, 64, 16  # elements of K
_SUMS_AT_ONCE = 2**14


def exponents(x, least):
    """As the format stores them: a subnormal has the least. Zero has none."""
    stored = (x.double().view(torch.int64) >> 52).short() & 2047
    return (stored - 1023).clamp_(min=least).masked_fill_(stored == 0, -1000)


def two_to(powers):
    return ((powers.long().clamp(min=-1022) + 1023) << 52).view(torch.float64)


def shifts(lines, route):
    """Each line is scaled by 2 to this."""
    largest = lines.abs().amax(1, keepdim=True)
    exponent = (largest.view(torch.int32) >> 23 & 255) - 127
    shift = (14 - exponent) // 2 * 2
    return shift if route == HALVES else (shift + 16).clamp(min=0)


def planes(lines, route):
    rest, parts = (lines.double() * two_to(shifts(lines, route))).float(), []
    for _ in range(route):
        parts.append(rest.to(torch.float16 if route == HALVES else torch.bfloat16))
        rest = rest - parts[-1].float()
    return parts


def samples(lines):
    k, index = lines.shape[1], torch.arange(128, device=lines.device)
    places = index // 8 * max(k // 16, 8) + index % 8
    scaled = (lines.abs().double() * two_to(shifts(lines, HALVES))).float()
    largest = scaled.amax(1, keepdim=True)
    levels = F.pad(scaled, (0, 128))[:, places] * (127 * 64 / largest.double()).float()
    return (
        torch.where(largest == 0, 127, levels.where(largest.isfinite(), 0)).clamp(max=127).floor()
    )


def ceilings(lines):
    """A bound on each line's thirds. Infinite if they would not add up to it."""
    last_bits = exponents(lines, -126) - 23 + shifts(lines, THIRDS)
    fits = (lines.isfinite() & ((last_bits >= -126) | (lines == 0))).all(1)
    return lines.abs().amax(1).clamp(min=2.0**31).where(fits, math.inf)


def route_of(a, b):
    """For the rows and columns of one tile."""
    if (samples(a).double() @ samples(b.T).double().T).min() >= 4 * 127**2:
        return HALVES
    largest_sum = ceilings(a).max() * ceilings(b.T).max() * a.shape[1]
    return THIRDS if largest_sum < 2.0**126 else UNSPLIT


def wgmma(a, b, sums):
    """One instruction, for (..., 16, M) and (..., 16, N). It lines its 17 terms up under the
    highest exponent, drops what lies below 25 fraction bits, and rounds their sum toward zero."""
    least = -14 if a.dtype == torch.float16 else -126
    a, b, sums = a.double()[..., None], b.double()[..., None, :], sums.double()
    highest = (exponents(a, least) + exponents(b, least)).amax(-3)
    unit = two_to(torch.maximum(highest, exponents(sums, -126)) - 25)
    products = (a * b).div_(unit.unsqueeze(-3)).trunc_()
    total = (products.sum(-3) + (sums / unit).trunc()) * unit
    unit = two_to(exponents(total, -126) - 23)
    return ((total / unit).trunc() * unit).float()


def step_sums(a, b, route):
    """Of each step in turn. Each starts from zero, so many are computed together."""
    together = max(1, _SUMS_AT_ONCE // (len(a) * b.shape[1]))

    def in_steps(lines):
        stack = F.pad(torch.stack(planes(lines, route)), (0, -lines.shape[1] % STEP))
        return stack.mT.contiguous().unflatten(1, (-1, STEP)).split(together, 1)

    for a_planes, b_planes in zip(in_steps(a), in_steps(b.T), strict=True):
        sums = a.new_zeros(a_planes.shape[1], len(a), b.shape[1])
        for order in reversed(range(route)):
            for i in range(order + 1):
                blocks = (x.split(INSTRUCTION, 1) for x in (a_planes[order - i], b_planes[i]))
                for a_block, b_block in zip(*blocks, strict=True):
                    sums = wgmma(a_block, b_block, sums)
        yield from sums


def multiply(a, b, route):
    """One tile, with K uncut."""
    if route == UNSPLIT:
        return (a.double() @ b.double()).float()

    totals = run = a.new_zeros(len(a), b.shape[1])
    for step, sums in enumerate(step_sums(a, b, route), 1):
        run = run + sums
        if step * STEP % RUN == 0 or step * STEP >= a.shape[1]:
            totals, before = totals + run, totals
            run = run - (totals - before)
    root = two_to(-(shifts(a, route) + shifts(b.T, route).T) // 2).float()
    return totals * root * root


def product(a, b):
    """The result for one tile, and its route."""
    route = route_of(a, b)
    return multiply(a, b, route), route
