"""The start of the `quantcli` process, and of `python -m quantcli`."""

import gc
import os
import sys

# Graphs and imports make many objects and little garbage, which the default would search often.
_ALLOCATIONS_BETWEEN_COLLECTIONS = 50_000
_INTERRUPTED = 130


def run() -> None:
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # closed by the caller; no other file may take its number
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: PTH123, SIM115
    try:
        from quantcli.cli.main import main

        main(prog_name="quantcli")
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    finally:
        gc.freeze()  # or the interpreter would search everything once more as it exits


if __name__ == "__main__":
    run()
