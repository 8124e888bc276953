"""What a newcomer sees first: the help, the starter config and a passing run's report."""

from pathlib import Path

import pytest
from click.testing import CliRunner
from rich.console import Console

from quantcli.cli.main import main
from quantcli.reports.blocks import Table
from quantcli.reports.terminal import show_blocks

LENET = Path(__file__).parents[2] / "sample_models/lenet"


def printed(*words):
    result = CliRunner().invoke(main, list(map(str, words)))
    assert result.exit_code == 0, result.output
    return result.stdout


def test_the_help_has_every_flag_once_and_in_short_groups():
    groups = [block.splitlines() for block in printed("calibrate", "--help").split("\n\n")]
    flags = [[line for line in group if line.startswith("  -")] for group in groups]
    assert sum(map(len, flags)) == len(main.get_command(None, "calibrate").params)
    assert max(map(len, flags)) <= 10


@pytest.mark.parametrize("word", ["web", "qnn", "tensorrt", "float_layers", "min_agreement"])
def test_the_starter_config_offers_todays_choices(word):
    assert word in printed("config", "init")


def test_a_passing_run_leads_with_what_matters(tmp_path):
    files = [LENET / "model.onnx", "--data", LENET / "calib.npz", "-o", tmp_path / "out.onnx"]
    lines = printed("calibrate", *files).splitlines()
    assert [line.split()[0] for line in lines[:4]] == ["Verdict", "Agreement", "Size", "Speed"]
    (methods,) = (line for line in lines if line.startswith("Methods"))
    assert "rounding" in methods and "dB" not in methods


def test_names_are_cut_no_further_than_they_stay_apart():
    names = [f"/model/layers.{x}/self_attention/output/dense_projection/MatMul" for x in (1, 11)]
    console = Console(width=50, record=True)
    show_blocks([Table("Layers", ["layer", "dB"], [[x, "30.0"] for x in names])], console, False)
    first, second = console.export_text().splitlines()[-2:]
    assert first != second and "11/self_attention" in second
