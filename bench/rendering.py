"""Measures the time and memory that `triton-gemm report` takes, on a run of invented numbers."""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench.invented import invented_run
from bench.targets import Target, as_table, exit_status


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.rendering", description=__doc__)
    parser.add_argument("--shapes", type=int, default=1000)
    shapes = parser.parse_args().shapes
    with tempfile.TemporaryDirectory() as folder:
        new, old = Path(folder, "new.json"), Path(folder, "old.json")
        invented_run(shapes).save(new)
        invented_run(shapes, seed=1).save(old)
        command = [sys.executable, "-m", "triton_gemm", "report", str(new), f"--against={old}"]
        start = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        seconds = time.perf_counter() - start
        print(f"The page has {Path(folder, 'report.html').stat().st_size / 1e6:.1f} MB.")
    peak_gb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9
    targets = [
        Target(f"seconds to report {shapes} shapes", "<", 30, seconds),
        Target("GB of memory at the peak", "<", 1, peak_gb),
    ]
    print(as_table(targets))
    return exit_status(targets)


if __name__ == "__main__":
    sys.exit(main())
