"""Joining float64's half-rate instructions in PTX."""

import pytest

from triton_gemm.runtime import dmma


def mma(d, a, b="%b"):
    return f"{dmma.HALF_RATE} {{ %{d}0, %{d}1 }}, {{ {a} }}, {{ {b} }}, {{ %{d}0, %{d}1 }};"


def joined(*lines):
    return [line.strip() for line in dmma.joined("\n".join(lines)).splitlines() if line]


def test_two_that_share_b_become_one_of_16_rows():
    assert joined(mma("x", "%a"), "// a comment", "mov.b64 %y0, %z;", mma("y", "%c")) == [
        "// a comment",
        "mov.b64 %y0, %z;",
        "mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64"
        " {%x0, %x1, %y0, %y1}, {%a, %c}, {%b}, {%x0, %x1, %y0, %y1};",
    ]


@pytest.mark.parametrize(
    "rest",
    [
        [mma("y", "%c", b="%other")],
        [mma("x", "%c")],
        [mma("x", "%a", b="%other"), mma("y", "%c")],
        ["st.shared.b64 [%p], %x1;", mma("y", "%c")],
        ["ld.shared.b64 %a, [%p];", mma("y", "%c")],
        ["ld.shared.b64 %b, [%p];", mma("y", "%c")],
        ["$L__BB0_2:", mma("y", "%c")],
        ["@%p1 bra $L__BB0_2;", mma("y", "%c")],
        [mma("y", "0d0000000000000000")],
    ],
)
def test_none_moves_past_what_depends_on_it(rest):
    assert joined(mma("x", "%a"), *rest) == [mma("x", "%a"), *rest]
