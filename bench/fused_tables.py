"""The manual's tables of `bench.epilogues` and `bench.training`."""

from statistics import geometric_mean

from bench import epilogues, training
from bench.program_tables import Row, cells, with_targets
from triton_gemm.report import display
from triton_gemm.report.results import Run


def users_epilogues(run: Run) -> list[Row]:
    def row(title: str, examples: list[str]) -> Row:
        found = {
            rival: epilogues.ratios(run.figures, rival, examples) for rival in epilogues.TARGETS
        }
        return {"Epilogue": title} | {
            f"Against {rival}": f"{geometric_mean(x):.2f} ({min(x):.2f})" if x else "-"
            for rival, x in found.items()
        }

    target = {f"Against {rival}": f"{x:.2f}" for rival, x in epilogues.TARGETS.items()}
    rows = [row(name, [name]) for name in epilogues.EXAMPLES]
    return [*rows, row("**all**", list(epilogues.EXAMPLES)), {"Epilogue": "Target"} | target]


def steps(run: Run) -> list[Row]:
    columns = {
        "Eager, ms": ("torch ms", ".2f"),
        "Ours, ms": ("ours ms", ".2f"),
        "Speed-up": ("ratio", ".2f"),
        "Gradients' error over eager's": ("gradient error", ".2f"),
    }
    targets = {name: target for name, (_, target) in training.STEPS.items()}
    return with_targets(run, "Forward and backward", targets, columns)


def losses(run: Run) -> list[Row]:
    def row(head: training.Head, title: str, name: str, target: float | None = None) -> Row:
        ratio = f"{name} ratio" if name in training.RIVALS else ""
        columns = {
            "ms": (f"{name} ms", ".1f"),
            "GiB": (f"{name} GiB", ".2f"),
            "Our speed-up": (ratio, ".2f"),
        }
        return {
            "Tokens x width x vocabulary": head.name,
            "Loss": title,
            **cells(run, head.name, columns),
            "Target": display.number(target, ".2f"),
        }

    rows = []
    for head in training.HEADS:
        targets = zip(training.RIVALS, (*head.targets, None), strict=True)
        rows += [row(head, "**ours**", "ours"), *(row(head, x, x, least) for x, least in targets)]
        rows.append(row(head, 'ours, with `"none"`', "none"))
        rows.append(row(head, f"ours, with {training.MANY_TOKENS:,} tokens", "many"))
    return rows


def headline(run: Run) -> list[Row]:
    columns = {
        "Against eager": ("eager ratio", ".2f"),
        "Against `torch.compile`": ("`torch.compile` ratio", ".2f"),
        "Eager's GiB": ("eager GiB", ".1f"),
        "Our GiB": ("ours GiB", ".1f"),
    }
    return [
        {"The loss: tokens x width x vocabulary": head.name, **cells(run, head.name, columns)}
        for head in training.HEADS
    ]
