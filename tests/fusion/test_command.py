"""`quantcli fuse` as users meet it, and the check that guards it."""

import dataclasses
import json
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner, Result

import quantcli
from quantcli.cli.main import main
from quantcli.fusion import rules
from quantcli.fusion.rule import Edit
from quantcli.runtime.made_up import made_up_batches
from tests.nets import Net, assert_same, describe, op_types, uniform


def command(*arguments: object) -> Result:
    return CliRunner().invoke(main, ["fuse", *map(str, arguments)])


def words(text: str) -> str:
    return " ".join(text.split())


def block(net: Net) -> str:
    y = net.op("Dropout", net.op("Relu", net.norm(net.conv(net.image(), 4, 4), 4)))
    return net.dense(net.op("Flatten", y), 256, 10)


@pytest.fixture
def net() -> Net:
    net = Net()
    net.output(block(net))
    return net


def test_writes_a_checked_model_and_a_second_run_finds_nothing(net: Net, tmp_path: Path) -> None:
    source, once, twice = net.save(tmp_path / "in"), tmp_path / "1.onnx", tmp_path / "2.onnx"
    done = command(source, "-o", once, "--report", tmp_path / "report.json")
    assert done.exit_code == 0, done.output
    assert "Nodes 7 -> 4" in words(done.stdout)
    assert_same(source, once, net.batches())
    report = json.loads((tmp_path / "report.json").read_text())
    assert {"rule": "batch_norm", "count": 1} in report["fusion"]["rules"]
    assert report["fusion"]["check"]["status"] == "equal"
    assert 0 < report["fusion"]["check"]["largest_difference"] < 1e-4
    assert report["latency"]["before_ms"] > 0

    again = command(once, "-o", twice)
    assert (again.exit_code, "nothing to fuse" in again.stdout) == (0, True)
    assert twice.read_bytes() == once.read_bytes()


def test_a_dry_run_needs_no_output_and_writes_none(net: Net, tmp_path: Path) -> None:
    source, output = net.save(tmp_path / "in"), tmp_path / "out.onnx"
    assert command(source, "--dry-run").exit_code == 0
    done = command(source, "--dry-run", "-o", output, "--disable", "dropout,matmul_add")
    assert "Nodes 7 -> 6" in words(done.stdout)
    assert not output.exists()
    assert command(source).exit_code == 2


def test_rules_are_listed_and_a_misspelt_one_is_refused(net: Net, tmp_path: Path) -> None:
    listing = command("--list-rules")
    assert all(rule.name in listing.stdout for rule in rules.RULES)
    done = command(net.save(tmp_path), "--dry-run", "--rules", "batchnorm")
    assert (done.exit_code, "Did you mean 'batch_norm'" in done.stderr) == (2, True)


@pytest.fixture
def faulty_batch_norm(monkeypatch: pytest.MonkeyPatch) -> None:
    """The rule now drops the BatchNormalization without folding it."""

    def drop(node):
        return Edit(lambda rewriter: rewriter.bypass(node.outputs[0], node.inputs[0]))

    patched = [
        dataclasses.replace(r, match=drop) if r.name == "batch_norm" else r for r in rules.RULES
    ]
    monkeypatch.setattr(rules, "RULES", patched)


@pytest.mark.usefixtures("faulty_batch_norm")
@pytest.mark.parametrize("saturated", [False, True])
def test_a_mismatch_names_the_rule_and_writes_no_model(saturated: bool, tmp_path: Path) -> None:
    net, output = Net(), tmp_path / "out.onnx"
    y = block(net)
    net.output(net.op("Sigmoid", net.op("Add", y, net.const(-40.0))) if saturated else y)
    done = command(net.save(tmp_path / "in"), "-o", output)
    assert (done.exit_code, output.exists()) == (1, False)
    assert "The rule at fault is batch_norm" in words(done.output)
    assert (
        command(tmp_path / "in/model.onnx", "-o", output, "--disable", "batch_norm").exit_code == 0
    )


@pytest.mark.parametrize("with_data", [False, True])
def test_a_custom_operator_is_kept_but_unchecked(with_data: bool, tmp_path: Path) -> None:
    net, output = Net(), tmp_path / "out.onnx"
    net.model.opset_import.add(domain="acme", version=1)
    y = net.op("Identity", block(net), domain="acme", strength=3)
    net.graph.output.append(describe(y, ["batch", 10]))
    data = ["--data", tmp_path / "in/calib"] if with_data else []
    done = command(net.save(tmp_path / "in"), "-o", output, *data, "--keep-failed")
    assert (done.exit_code, "NOT CHECKED" in words(done.stderr)) == (1, True)
    assert op_types(output) == ["Conv", "Relu", "Flatten", "Gemm", "Identity"]
    assert onnx.load(output).graph.node[-1] == net.graph.node[-1]


def test_inputs_that_cannot_be_guessed_mean_a_failure(tmp_path: Path) -> None:
    net = Net()
    y = net.op("Reshape", net.input("x", ["batch", "size"]), net.const([-1, 1009]))
    net.output(net.dense(y, 1009, 4))
    net.sizes["size"] = [1009]
    done = command(net.save(tmp_path), "-o", tmp_path / "out.onnx")
    assert done.exit_code == 1 and not (tmp_path / "out.onnx").exists()
    assert all(text in words(done.stderr) for text in ("NOT CHECKED", "Give --data"))


def noisy(net: Net, kind: str) -> str:
    y = block(net)
    if kind == "Dropout":
        return net.op(kind, y, net.const(0.5), net.const(True))
    return net.op("Add", y, net.op(kind, y))


@pytest.mark.parametrize("kind", ["Dropout", "RandomNormalLike", "RandomUniformLike"])
def test_a_random_model_is_checked_on_equal_draws_and_stays_random(
    kind: str, tmp_path: Path
) -> None:
    net, output = Net(), tmp_path / "out.onnx"
    net.output(noisy(net, kind))
    report = quantcli.fuse(net.save(tmp_path / "in"), output).report
    assert (report.fusion.check.status, report.drift, report.alerts) == ("equal", None, ())
    assert "draws random numbers" in report.warnings[0]
    assert "seed" not in {a.name for node in onnx.load(output).graph.node for a in node.attribute}


def chaotic(net: Net) -> str:
    """Like a vocoder's phase, it turns the last bit of a sum into a different result."""
    return net.op("Sin", net.op("Mul", net.op("Abs", block(net)), net.const(1e7)))


def test_a_chaotic_model_is_checked_step_by_step(tmp_path: Path) -> None:
    net = Net()
    net.output(chaotic(net))
    report = quantcli.fuse(net.save(tmp_path / "in"), tmp_path / "out.onnx").report
    check = report.fusion.check
    assert (check.status, check.stepwise, report.written) == ("equal", True, False)
    assert check.sqnr_db < 18 and "amplifies any rounding" in report.gates[-1].note
    options = {"data": tmp_path / "in/calib", "gates": {"max_abs_error": 2}}
    assert quantcli.fuse(tmp_path / "in/model.onnx", tmp_path / "out.onnx", **options).passed


@pytest.mark.usefixtures("faulty_batch_norm")
@pytest.mark.parametrize("build", [chaotic, partial(noisy, kind="RandomNormalLike")])
def test_neither_chaos_nor_chance_hides_a_faulty_rule(build, tmp_path: Path) -> None:
    net = Net()
    net.output(build(net))
    report = quantcli.fuse(net.save(tmp_path / "in"), tmp_path / "out.onnx").report
    assert (report.fusion.check.rule_at_fault, report.written) == ("batch_norm", False)


def test_made_up_inputs_are_valid_varied_and_seeded() -> None:
    net = Net()
    net.sizes.update(steps=[4], features=[6])
    ids = net.input("ids", ["batch", "steps"], uniform(0, 50), "i4")
    mask = net.input("attention_mask", ["batch", "steps"], uniform(0, 2), "i8")
    rows = net.op("Gather", net.random(50, 6), net.op("Cast", ids, to=onnx.TensorProto.INT64))
    root = net.op("Sqrt", net.input("variance", ["batch", 2]))
    net.output(
        rows, root, net.op("Neg", mask), net.project(net.input("x", ["batch", "features"]), 6, 2)
    )
    batches = [batch.feeds for batch in made_up_batches(net.ir(), seed=1)]
    assert len({feeds["ids"].shape for feeds in batches}) > 1
    assert 25 < max(feeds["ids"].max() for feeds in batches) < 50
    assert all(feeds["attention_mask"][:, 0].all() for feeds in batches)
    assert all((feeds["variance"] > 0).all() for feeds in batches)
    np.testing.assert_equal([b.feeds for b in made_up_batches(net.ir(), seed=1)], batches)


@pytest.mark.usefixtures("faulty_batch_norm")
@pytest.mark.parametrize("mask", [-1e4, -1e9])
def test_a_mask_does_not_hide_a_mismatch(mask: float, tmp_path: Path) -> None:
    net = Net()
    net.output(net.op("Where", net.const(np.arange(10) > 0), block(net), net.const(mask)))
    assert not quantcli.fuse(net.save(tmp_path), None, dry_run=True).passed


def test_the_function_does_not_replace_its_data_or_config(net: Net, tmp_path: Path) -> None:
    source, data, config = net.save(tmp_path), tmp_path / "calib/000.npz", tmp_path / "c.yaml"
    config.write_text("seed: 1")
    for output in (data, config):
        with pytest.raises(quantcli.InputError, match="is an input"):
            quantcli.fuse(source, output, data=data, config=quantcli.load_config(config))
