"""The arithmetic of the `planes` kernels, in torch. The GPU tests hold the kernels to its bits."""

import math

import torch
import torch.nn.functional as F

HALVES, THIRDS, UNSPLIT = 2, 3, 0
RUN, STEP, INSTRUCTION = 512, 64, 16  # elements of K


def exponents(x, least):
    """As the format stores them: a subnormal has the least. Zero has none."""
    return torch.where(x == 0, -1000, (torch.frexp(x).exponent - 1).clamp(min=least))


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


def ceiling(lines):
    last_bits = exponents(lines, -126) - 23 + shifts(lines, THIRDS)
    fits = lines.isfinite().all() and ((last_bits >= -126) | (lines == 0)).all()
    return max(lines.abs().max().item(), 2.0**31) if fits else math.inf


def route_of(a, b):
    """For the rows and columns of one tile."""
    if (samples(a).double() @ samples(b.T).double().T).min() >= 4 * 127**2:
        return HALVES
    return THIRDS if ceiling(a) * ceiling(b.T) * a.shape[1] < 2.0**126 else UNSPLIT


def wgmma(a, b, sums):
    """One instruction, for (M, 16) and (N, 16). It lines its 17 terms up under the highest
    exponent, drops what lies below 25 fraction bits, and rounds their sum toward zero."""
    least = -14 if a.dtype == torch.float16 else -126
    a, b, sums = a.double()[:, None], b.double(), sums.double()
    highest = (exponents(a, least) + exponents(b, least)).amax(2)
    unit = two_to(torch.maximum(highest, exponents(sums, -126)) - 25)
    total = ((a * b / unit[..., None]).trunc().sum(2) + (sums / unit).trunc()) * unit
    unit = two_to(exponents(total, -126) - 23)
    return ((total / unit).trunc() * unit).float()


def multiply(a, b, route):
    """One tile, with K uncut."""
    if route == UNSPLIT:
        return (a.double() @ b.double()).float()

    a_planes, b_planes = planes(a, route), planes(b.T, route)
    totals = run = zeros = a.new_zeros(len(a), b.shape[1])
    for step in range(0, a.shape[1], STEP):
        sums, end = zeros, min(step + STEP, a.shape[1])
        for order in reversed(range(route)):
            for i in range(order + 1):
                for start in range(step, end, INSTRUCTION):
                    depth = slice(start, start + INSTRUCTION)
                    sums = wgmma(a_planes[order - i][:, depth], b_planes[i][:, depth], sums)
        run = run + sums
        if end % RUN == 0 or end == a.shape[1]:
            totals, before = totals + run, totals
            run = run - (totals - before)
    root = two_to(-(shifts(a, route) + shifts(b.T, route).T) // 2).float()
    return totals * root * root


def product(a, b):
    """The result for one tile, and its route."""
    route = route_of(a, b)
    return multiply(a, b, route), route
