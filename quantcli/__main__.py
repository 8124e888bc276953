"""The start of the `quantcli` process, and of `python -m quantcli`."""

import gc

# Graphs and imports make many objects and little garbage, which the default would search often.
_ALLOCATIONS_BETWEEN_COLLECTIONS = 50_000


def run() -> None:
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    from quantcli.cli.main import main

    try:
        main(prog_name="quantcli")
    finally:
        gc.freeze()  # or the interpreter would search everything once more as it exits


if __name__ == "__main__":
    run()
