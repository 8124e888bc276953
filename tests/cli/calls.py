"""`quantcli calibrate` on the files in the current folder."""

from pathlib import Path

from click.testing import CliRunner

from quantcli.cli.main import main

CALIBRATE = ["calibrate", "model.onnx", "--data", "calib", "-o", "out/q.onnx", "--threads", "1"]
FAST = ("--effort", "fast")
OUTPUT = Path("out/q.onnx")


def calibrate(*flags, config=None):
    """A flag that is repeated here replaces the usual one."""
    if config is not None:
        Path("c.yaml").write_text(config, "utf-8")
        flags += ("-c", "c.yaml")
    return CliRunner().invoke(main, [*CALIBRATE, *map(str, flags)], catch_exceptions=False)


def files_in(folder="out"):
    return {path.name: path.is_file() and path.read_bytes() for path in Path(folder).glob("*")}
