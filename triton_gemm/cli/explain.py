"""`triton-gemm explain`. It needs no GPU."""

import argparse

from triton_gemm.cli import cases
from triton_gemm.core.device import PRESETS, current_gpu
from triton_gemm.dispatch import planning
from triton_gemm.explanation import explain_problem
from triton_gemm.workloads.case import Case


def add_arguments(parser: argparse.ArgumentParser) -> None:
    cases.add_shape(parser)
    parser.add_argument(
        "--gpu", choices=PRESETS, type=str.lower, help="default: this machine's, or else h100"
    )


def run(args: argparse.Namespace) -> int:
    case = Case.parse_shape(args.shape[0], **cases.given_fields(args))
    device = PRESETS[args.gpu] if args.gpu else current_gpu()
    if device is None:
        print("No GPU here, so this is for an H100; --gpu names another.")
        device = PRESETS["h100"]
    if cause := case.unsupported_on(device):
        raise ValueError(cause)
    print(explain_problem(case.problem(), device, planning.current_records()))
    return 0
