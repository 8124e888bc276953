"""How much longer a program takes while it is recorded.

python -m benchmarks.recording [--pairs N] -- python app.py samples/
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.process import QUANTCLI, machine, measure, table


def seconds(*command: object) -> float:
    cost = measure(*command)
    if cost.error:
        sys.exit(cost.error)
    return cost.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=7)
    parser.add_argument("command", nargs="+")
    options = parser.parse_args()
    pairs = []
    for index in range(options.pairs):
        with tempfile.TemporaryDirectory() as scratch:
            recorded = (QUANTCLI, "record", "-o", Path(scratch, "recording"), "--")
            order = 1 if index % 2 else -1  # neither always runs first
            times = [seconds(*words, *options.command) for words in [(), recorded][::order]]
            pairs.append(times[::order])
    low, ratio, high = statistics.quantiles([after / before for before, after in pairs], n=4)
    alone = statistics.median(before for before, _ in pairs)
    row = [f"{alone:.1f}", f"{ratio:.2f}", f"{low:.2f} to {high:.2f}"]
    print(
        machine(), table(["Seconds alone", "Recorded, over alone", "Quartiles"], [row]), sep="\n\n"
    )


if __name__ == "__main__":
    main()
