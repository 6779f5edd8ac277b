"""The arithmetic of the `planes` kernels, in torch. The GPU tests hold the kernels to its bits."""

import math

import torch
import torch.nn.functional as F

FP16X3, BF16X6, UNSPLIT = 2, 3, 0
RUN, STEP, INSTRUCTION = 512, 64, 16  # elements of K
MEAN_TRUNCATION, CORRECTION = 2.0**-24 / math.log(4), 2.0**-24 / 3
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
    if route == FP16X3:
        return shift
    return (shift + 16).clamp(min=0).where(largest.isfinite(), shift + 16)


def planes(lines, route):
    scaled = (lines.double() * two_to(shifts(lines, route))).float()
    rest, parts = scaled, []
    for plane in range(route):
        if plane == 2:
            may_be_exact = (rest == 0) | ((lines == lines.floor()) & (lines.abs() < 2**24))
            rest = rest.where(may_be_exact, fma(scaled, CORRECTION, rest))
        part = rest if plane == route - 1 else rest.where(rest.isfinite(), 0)
        if plane == 0:
            least = (lines != 0) * (2.0**-24 if route == FP16X3 else 2.0**-126)
            part = part.abs().maximum(least).copysign(lines)
        parts.append(part.to(torch.float16 if route == FP16X3 else torch.bfloat16))
        rest = rest - parts[-1].float()
    return parts


def fma(x, factor, addend):
    return (x.double() * torch.tensor(factor).float().item() + addend.double()).float()


def sampled(lines):
    """A line that is not finite counts as an ordinary one."""
    k, index = lines.shape[1], torch.arange(128, device=lines.device)
    found = F.pad(lines, (0, 128))[:, index // 8 * max(k // 32 * 2, 8) + index % 8]
    return found.where(lines.isfinite().all(1, keepdim=True), index % 2 - 0.5)


def samples(lines):
    scaled = (lines.abs().double() * two_to(shifts(lines, FP16X3))).float()
    largest = scaled.amax(1, keepdim=True)
    levels = sampled(scaled) * (127 * 64 / largest.double()).float()
    return levels.where((largest > 0) & largest.isfinite(), 127).clamp(max=127).floor()


def largest_integers(lines):
    """0 for a line with a fraction among its samples, or as its largest."""
    values, largest = sampled(lines), lines.abs().amax(1)
    is_integer = (values == values.floor()).all(1) & (largest == largest.floor())
    return largest.where(is_integer & (largest < 2**34), 0)


def are_short(lines):
    """Those that may hold only integers, or only numbers of 16 bits."""
    sizes = lines.abs()
    largest, smallest = sizes.amax(1), sizes.where(sizes > 0, math.inf).amin(1)
    low_bits = (largest.view(torch.int32) | smallest.view(torch.int32)) & 255
    return (largest_integers(lines) > 0) | (low_bits == 0) & (largest > 0) & largest.isfinite()


def sign_classes(lines):
    """0 for mixed signs, 1 for mostly one, and 2 if most samples are also far below the largest."""
    positive, negative = (sampled(lines) > 0).sum(1), (sampled(lines) < 0).sum(1)
    is_peaked = (samples(lines) == 127).sum(1) < 32
    is_one_signed = positive.maximum(negative) > 3 * positive.minimum(negative)
    return (is_one_signed * (1 + is_peaked)).float()


def nonzero_samples(lines):
    return (sampled(lines).abs() > 0).sum(1).float()


def are_sparse(lines):
    return (nonzero_samples(lines) > 0) & (nonzero_samples(lines) < 16)


def would_drift(a, b):
    sides = a, b.T
    integer = any((largest_integers(x) > 0).float().mean() > 0.75 for x in sides)
    sparse = any(nonzero_samples(x).mean() < 4 for x in sides)
    one_signed = all((sign_classes(x) > 0).float().mean() > 0.75 for x in sides)
    return not integer and (sparse or one_signed)


def ceilings(lines):
    """A bound on each line's thirds. Infinite if they would not add up to it."""
    last_bits = exponents(lines, -126) - 23 + shifts(lines, BF16X6)
    fits = ((last_bits >= -126) | (lines == 0)).all(1)
    bounds = lines.abs().amax(1).clamp(min=2.0**31).where(fits, math.inf)
    return bounds.where(lines.isfinite().all(1), 2.0**31)


def route_of(a, b):
    """For the rows and columns of one tile."""

    def product_of_largest(note):
        return note(a).max() * note(b.T).max()

    if (
        (samples(a).double() @ samples(b.T).double().T).min() >= 4 * 127**2
        and product_of_largest(largest_integers) <= 2**22
        and product_of_largest(sign_classes) <= 1
        and not (are_sparse(a).any() or are_sparse(b.T).any())
    ):
        return FP16X3
    fits = product_of_largest(ceilings) * a.shape[1] < 2.0**126
    return BF16X6 if fits and not would_drift(a, b) else UNSPLIT


def wgmma(a, b, sums):
    """One instruction, for (..., 16, M) and (..., 16, N). It lines its 17 terms up under the
    highest exponent, drops what lies below 25 fraction bits, and rounds their sum toward zero."""
    least = -14 if a.dtype == torch.float16 else -126
    a, b, sums = a.double()[..., None], b.double()[..., None, :], sums.double()
    highest = (exponents(a, least) + exponents(b, least)).amax(-3)
    unit = two_to(torch.maximum(highest, exponents(sums, -126)) - 25)
    exact = a[..., 0].mT @ b[..., 0, :] + sums
    products = (a * b).div_(unit.unsqueeze(-3)).trunc_()
    total = (products.sum(-3) + (sums / unit).trunc()) * unit
    unit = two_to(exponents(total, -126) - 23)
    return ((total / unit).trunc() * unit).where(exact.isfinite(), exact).float()


def partial_sums(a, b, route):
    """In the kernel's order. Each starts from zero, so many are computed together."""
    together = max(1, _SUMS_AT_ONCE // (len(a) * b.shape[1]))

    def in_order(lines):
        stack = F.pad(torch.stack(planes(lines, route)), (0, -lines.shape[1] % STEP))
        steps = stack.mT.unflatten(1, (-1, STEP // INSTRUCTION, INSTRUCTION))
        return steps.flip(2).flatten(1, 2).split(together, 1)

    for a_planes, b_planes in zip(in_order(a), in_order(b.T), strict=True):
        sums = a.new_zeros(a_planes.shape[1], len(a), b.shape[1])
        for order in reversed(range(route)):
            for i in range(order + 1):
                sums = wgmma(a_planes[order - i], b_planes[i], sums)
        yield from sums


def two_sum(large, small):
    total = large + small
    return total, (small - (total - large)).fmax(total.new_tensor(-(2.0**126)))


def multiply(a, b, route):
    """One tile, with K uncut."""
    if route == UNSPLIT:
        return (a.double() @ b.double()).float()

    totals = run = a.new_zeros(len(a), b.shape[1])
    for count, sums in enumerate(partial_sums(a, b, route), 1):
        done = count * INSTRUCTION
        if done % RUN == 0 or (done % STEP == 0 and done >= a.shape[1]):
            totals, run = two_sum(totals, run)
        run = run + sums
    totals, remainder = two_sum(totals, run)
    is_inexact = route == FP16X3 and not (are_short(a).any() and are_short(b.T).any())
    dither = (totals - (totals.view(torch.int32) & -16 | 8).view(torch.float32)) / 16
    correction = remainder.where(remainder != 0, dither)
    if route == FP16X3:
        correction = fma(totals, MEAN_TRUNCATION, correction)
    totals = totals + correction.where((remainder != 0) | is_inexact, 0)
    root = two_to(-(shifts(a, route) + shifts(b.T, route).T) // 2).float()
    return totals * root * root


def product(a, b):
    """The result for one tile, and its route."""
    route = route_of(a, b)
    return multiply(a, b, route), route
