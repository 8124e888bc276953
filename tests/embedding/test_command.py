"""`quant-embedding` as users run it, alone and chained."""

import json
import tracemalloc
from contextlib import contextmanager
from itertools import permutations
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import quantcli
from quantcli.cli.main import main
from quantcli.quantize.embedding.writer import floats
from quantcli.quantize.emit import graph as emitter
from quantcli.system import progress
from tests.embedding.tables import compress, gaussian, lookup
from tests.nets import Net, run, worst_sqnr_db

ROOT = Path(__file__).parents[2]
GLOSSES = ROOT / "sample_models/glosses"


def cli(*arguments):
    return CliRunner().invoke(main, ["quant-embedding", *map(str, arguments)])


def accuracy(model):
    data = np.load(GLOSSES / "eval.npz")
    logits = run(model, [{"words": data["words"]}], optimize=True)[0]["logits"]
    return np.mean(logits.argmax(1) == data["label"])


@pytest.mark.parametrize(("bits", "size"), [(8, 0.3), (4, 0.19)])
def test_the_sample_model_keeps_its_accuracy(tmp_path, bits, size):
    source, output, report = GLOSSES / "model.onnx", tmp_path / "out.onnx", tmp_path / "r.json"
    result = cli(source, "-o", output, "--bits", bits, "--report", report)
    assert result.exit_code == 0, result.output
    assert accuracy(output) > accuracy(source) - 0.005 > 0.85
    assert output.stat().st_size < size * source.stat().st_size
    tables = json.loads(report.read_text())["embedding"]["tables"]
    assert {table["name"]: table["kind"] for table in tables} == {
        "bag.weight": "fused_embedding_seq_pool",
        "opening.weight": "lookup_table",
        "ngrams": "pyramid_hash",
    }
    for table in tables:
        assert f"{table['sqnr_db']:.1f} dB" in result.stdout


def test_a_paddleslim_config_works_as_written(tmp_path):
    config = ROOT / "configs/embedding_paddleslim.yaml"
    result = quantcli.quant_embedding(GLOSSES / "model.onnx", tmp_path / "out.onnx", config=config)
    found = {t.name: (t.codec, t.threshold) for t in result.report.embedding.tables}
    assert found["bag.weight"] == ("abs_max", 0.5)
    assert found["opening.weight"] == ("log", None)
    assert accuracy(tmp_path / "out.onnx") > 0.87


def test_with_data_a_gate_decides_what_is_written(tmp_path):
    source = lookup(gaussian(200, 32)).save(tmp_path)
    arguments = source, "--data", tmp_path / "eval", "--min-sqnr", 35, "-o", tmp_path / "out.onnx"
    assert cli(*arguments, "--bits", 4).exit_code == 1
    assert not (tmp_path / "out.onnx").exists()
    assert cli(*arguments).exit_code == 0
    assert (tmp_path / "out.onnx").exists()


def test_drift_that_is_partly_chance_is_called_out(tmp_path):
    net = lookup(gaussian(200, 32))
    net.output(net.op("RandomNormalLike", "rows"))
    source = net.save(tmp_path)
    result = quantcli.quant_embedding(source, tmp_path / "out.onnx", data=tmp_path / "eval")
    assert any("random numbers" in warning for warning in result.report.warnings)


def test_a_ruined_table_is_called_out_without_data(tmp_path):
    source = lookup(gaussian(200, 32)).save(tmp_path)
    result = cli(source, "-o", tmp_path / "out.onnx", "--threshold", 0.001, "-q")
    assert result.exit_code == 1 and "'table' keeps only" in result.stderr


def test_the_same_seed_gives_the_same_bytes(tmp_path):
    source = lookup(gaussian(6000, 64)).save(tmp_path)
    for name in "ab":
        quantcli.quant_embedding(source, tmp_path / name, bits=4)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


@pytest.mark.parametrize(
    ("table", "settings", "message"),
    [
        (gaussian(4, 8), {}, "no embedding table to quantize.*too small"),
        (gaussian(99, 8) * np.nan, {}, "'table' holds NaN"),
        (gaussian(99, 8), {"exclude": ["tabel"]}, "Did you mean"),
        (gaussian(99, 8), {"quantize_op_types": "pyramid_hash"}, "neither Gather nor lookup_table"),
        (gaussian(99, 8), {"codec": "log", "block_size": 16}, "block_size has no effect"),
        (gaussian(99, 8), {"gates": {"min_sqnr_db": 20}}, "needs data"),
    ],
)
def test_refusals_write_nothing(tmp_path, table, settings, message):
    with pytest.raises(quantcli.InputError, match=message):
        quantcli.quant_embedding(lookup(table).save(tmp_path), tmp_path / "out.onnx", **settings)
    assert not (tmp_path / "out.onnx").exists()


def test_compressing_twice_is_refused(tmp_path):
    quantcli.quant_embedding(lookup(gaussian(99, 8)).save(tmp_path), tmp_path / "once.onnx")
    result = cli(tmp_path / "once.onnx", "-o", tmp_path / "twice.onnx")
    assert (result.exit_code, "compressed already" in result.stderr) == (2, True)


def test_a_wrong_decoder_is_caught(monkeypatch):
    right = emitter.decode_lookup
    monkeypatch.setattr(
        emitter,
        "decode_lookup",
        lambda write, *rest: write.op("Mul", right(write, *rest), floats(1.02)),
    )
    with pytest.raises(quantcli.QuantcliError, match="does not give the table's values"):
        compress(lookup(gaussian(99, 32)))


def test_external_tables_are_streamed_with_progress(tmp_path):
    table, advances = np.tile(gaussian(1000, 64), (320, 1)), []
    net = lookup(table)
    net.external_data = True
    source = net.save(tmp_path)

    @contextmanager
    def display(description, total):
        yield advances.append if description.startswith("Compressing") else lambda _: None

    convert = quantcli.quant_embedding  # imported before memory is traced
    tracemalloc.start()
    try:
        with progress.displayed_by(display):
            convert(source, tmp_path / "out.onnx", effort="fast")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < table.nbytes / 2
    assert (sum(advances), len(advances) > 20) == (len(table), True)
    assert worst_sqnr_db(source, tmp_path / "out.onnx", net.batches()) > 42


def language_model():
    net = Net()
    table = net.random(2000, 192, scale=0.2, name="table")
    rows = net.op("Gather", table, net.tokens(2000))
    hidden = net.op("Tanh", net.dense(net.op("ReduceMean", rows, axes=[1], keepdims=0), 192, 192))
    logits = net.op("MatMul", hidden, net.op("Transpose", table))
    net.output(net.op("Add", net.op("Mul", logits, net.const(0.5)), net.random(2000, scale=0.01)))
    return net


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("order", list(permutations(["fuse", "quant_embedding"])), ids="-".join)
def test_the_commands_chain(tmp_path, order, bits):
    net = language_model()
    source = current = net.save(tmp_path)
    for name in order:
        settings = {} if name == "fuse" else {"bits": bits}
        assert getattr(quantcli, name)(current, tmp_path / name, **settings).passed
        current = tmp_path / name
    final = tmp_path / "final.onnx"
    result = quantcli.calibrate(current, tmp_path / "calib", final, effort="fast")
    assert len(result.report.calibration.layers) == 1
    assert final.stat().st_size < (bits / 32 + 0.07) * source.stat().st_size
    onnx.checker.check_model(final, full_check=True)
    assert worst_sqnr_db(source, final, net.batches()) > {8: 30, 4: 15}[bits]
