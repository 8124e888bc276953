"""Folders whose graphs generate together, and what the report says of decoding."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from click.testing import CliRunner

import quantcli
from quantcli.api.commands import inspect
from quantcli.batch.expand import read_jobs
from quantcli.batch.reuse import inputs_hash
from quantcli.batch.steps import run_steps
from quantcli.cli.main import main
from quantcli.system.errors import ConfigError, InputError, ModelError
from tests.decoders import WIDTH, WORDS, export

ENCODER, MERGED = "encoder_model.onnx", "decoder_model_merged.onnx"
SPLIT = ("decoder_model.onnx", "decoder_with_past_model.onnx")
LAYOUTS = [
    (ENCODER, MERGED),
    (ENCODER, *SPLIT),
    (ENCODER, SPLIT[0]),
    (MERGED,),
    SPLIT,
    ("model.onnx",),
]


@pytest.fixture(scope="module")
def merged(tmp_path_factory):
    folder, text = export(tmp_path_factory.mktemp("merged") / "model", ENCODER, MERGED)
    small = folder.with_name("small")
    return folder, text, quantcli.calibrate(folder, text, small, bits=8, methods={"rounding": True})


def spoil(path, name):
    model = onnx.load(path)
    (tensor,) = (x for x in model.graph.initializer if x.name == name)
    tensor.raw_data = onnx.numpy_helper.to_array(tensor)[::-1].tobytes()
    onnx.save(model, path)


@pytest.mark.parametrize("names", LAYOUTS, ids=" ".join)
def test_each_layout_gives_a_folder_of_the_same_names_that_is_judged_as_a_whole(tmp_path, names):
    folder, text = export(tmp_path / "model", *names)
    report = quantcli.calibrate(folder, text, tmp_path / "small", bits=8, show_samples=True).report
    written = {x.name for x in (tmp_path / "small").iterdir()}
    assert written == {".quantcli.json", *(x.name for x in folder.iterdir())}
    assert report.task.name == ("generation" if ENCODER in names else "language-model")
    assert 0 < report.task.kl < 0.05 and not report.alerts
    assert report.candidate.bytes == sum((tmp_path / "small" / x).stat().st_size for x in names)
    assert report.kernels.integer_share > 0.9
    shown = report.generation
    assert shown.prefill.pairs >= 5 and shown.prefill.ratio > 0 and shown.decode.ratio > 0
    assert set(shown.text_before.split()) <= set(WORDS) and shown.text_after
    if ENCODER not in names:
        assert 0 < shown.kl_cached < 0.05 and shown.perplexity_cached_after > 1


def test_the_kl_is_that_of_one_pass_along_the_originals_tokens(merged, tmp_path):
    folder, _, result = merged
    (tmp_path / "one.txt").write_text("w5 w6 w7 w8")
    report = quantcli.compare(folder, result.output, tmp_path / "one.txt", show_samples=True).report
    tokens = [1, *map(WORDS.index, report.generation.text_before.split())][:-1]
    logs = []
    for each in (folder, result.output):
        (hidden,) = ort.InferenceSession(each / ENCODER).run(None, {"input_ids": [[5, 6, 7, 8]]})
        session = ort.InferenceSession(each / MERGED)
        feeds = {x.name: np.zeros((1, 1, 0, WIDTH), "f4") for x in session.get_inputs()}
        feeds |= {
            "input_ids": [tokens],
            "encoder_hidden_states": hidden,
            "use_cache_branch": [False],
        }
        logits = session.run(["logits"], feeds)[0][0].astype(float)
        logs.append(logits - np.log(np.exp(logits).sum(1, keepdims=True)))
    kl = (np.exp(logs[0]) * (logs[0] - logs[1])).sum(1).mean()
    assert report.task.kl == pytest.approx(kl, rel=0.05)


def test_both_branches_of_a_merged_decoder_are_fitted_and_share_their_codes(merged):
    _, _, result = merged
    layers = [x for x in result.report.calibration.layers if x.name.startswith(MERGED)]
    assert len(layers) == 2 * 8 + 2 and all(x.input and "rounding" in x.methods for x in layers)
    stored = onnx.load(result.output / MERGED).graph.initializer
    assert sum(x.data_type == onnx.TensorProto.INT8 and len(x.dims) == 2 for x in stored) == 10 + 1


def test_the_original_agrees_with_itself_and_a_spoilt_encoder_fails_the_gate(merged, tmp_path):
    folder, text, _ = merged
    same = quantcli.compare(folder, folder, text, max_samples=4).report
    assert (same.task.kl, same.task.agreement, same.task.words_changed) == (0, 1, 0)
    spoilt, _ = export(tmp_path / "spoilt", ENCODER, MERGED)
    spoil(spoilt / ENCODER, onnx.load(spoilt / ENCODER).graph.initializer[0].name)
    settings = {"max_samples": 8, "gates": {"max_kl": 0.05}, "show_samples": True}
    report = quantcli.compare(folder, spoilt, text, **settings).report
    assert not report.passed and report.task.words_changed > 0.3
    assert report.task.changed[0].before != report.task.changed[0].after


def test_a_cache_that_is_written_wrongly_raises_the_alarm(tmp_path):
    folder, text = export(tmp_path / "model", "model.onnx")
    model = onnx.load(folder / "model.onnx")
    for node in model.graph.node:
        node.op_type = "Exp" if node.output[0].startswith("present") else node.op_type
    onnx.save(model, folder.with_name("wrong.onnx"))
    report = quantcli.compare(folder, folder.with_name("wrong.onnx"), text).report
    assert report.task.kl == 0 and "through its own cache" in report.alerts[0]


def test_a_failed_gate_writes_no_graph(merged, tmp_path):
    folder, text, _ = merged
    result = quantcli.calibrate(folder, text, tmp_path / "x", effort="fast", gates={"max_kl": 0})
    assert not result.passed and not list(tmp_path.iterdir())


def test_a_pattern_needs_to_fit_only_one_graph(merged, tmp_path):
    folder, text, _ = merged
    settings = {"effort": "fast", "max_samples": 8}
    report = quantcli.calibrate(folder, text, tmp_path / "x", exclude="table", **settings).report
    assert [x.name for x in report.embedding.skipped] == [f"{MERGED}: table"]
    with pytest.raises(ConfigError, match="fits no layer"):
        quantcli.calibrate(folder, text, tmp_path / "y", exclude="nothing", **settings)


def test_without_data_it_says_that_accuracy_was_not_measured(merged, tmp_path):
    arguments = ["calibrate", str(merged[0]), "-o", str(tmp_path / "x"), "--dynamic"]
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 0 and "Accuracy was not measured" in result.output
    assert (tmp_path / "x" / MERGED).is_file()


def test_inspect_tells_of_every_graph(merged):
    result = merged[2]
    report = inspect(result.output).report
    assert report.reference.bytes == result.report.candidate.bytes
    assert {x.name.partition(":")[0] for x in report.inspection.layers} == {ENCODER, MERGED}


def test_it_asks_which_decoder_is_meant(tmp_path):
    folder, text = export(tmp_path / "model", ENCODER, MERGED, *SPLIT)
    with pytest.raises(ModelError, match="--graph"):
        quantcli.calibrate(folder, text, tmp_path / "x")
    arguments = ["calibrate", folder, "--data", text, "-o", tmp_path / "x", "--effort", "fast"]
    chosen = ["--graph", ENCODER, "--graph", MERGED]
    assert CliRunner().invoke(main, [*map(str, arguments), *chosen]).exit_code == 0
    assert {x.name for x in (tmp_path / "x").glob("*.onnx")} == {ENCODER, MERGED}


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("x.onnx", {}, "has to name a folder"),
        (
            "x",
            {"shapes": {"past_key_values.0.decoder.key": "1x1x4x64"}},
            "changes from step to step",
        ),
        ("x", {"graph_methods": {"encoder.onnx": {"rounding": True}}}, f"Did you mean '{ENCODER}'"),
        ("x", {"exclude": f"{ENCODER}: table"}, "fits no layer"),
    ],
)
def test_what_does_not_suit_these_graphs_is_refused(merged, tmp_path, name, settings, message):
    with pytest.raises(InputError, match=message):
        quantcli.calibrate(merged[0], merged[1], tmp_path / name, **settings)


def test_a_shape_fixes_the_encoders_input_and_not_the_decoders_of_that_name(merged, tmp_path):
    ids = {"input_ids": np.random.default_rng(0).integers(3, len(WORDS), (40, 6))}
    result = quantcli.calibrate(merged[0], ids, tmp_path / "x", shapes={"input_ids": "1x6"})
    shapes = [
        next(x.shape for x in ort.InferenceSession(result.output / name).get_inputs())
        for name in (ENCODER, MERGED)
    ]
    assert shapes[0] == [1, 6] and all(isinstance(size, str) for size in shapes[1])
    assert result.report.task.kl < 0.05


def test_tuning_meets_a_gate_on_the_whole_and_its_config_gives_every_graph_again(merged, tmp_path):
    folder, text, plain = merged
    gates = {"max_kl": plain.report.task.kl / 10, "max_size_ratio": 0.9}
    tuned = quantcli.calibrate(folder, text, tmp_path / "x", gates=gates, tune={"enabled": True})
    assert tuned.passed and tuned.report.calibration.tune.met
    changed = [x.name for x in tuned.report.calibration.regions if x.reason]
    assert {name.partition(":")[0] for name in changed} == {ENCODER, MERGED}
    again = quantcli.calibrate(folder, text, tmp_path / "y", config=tuned.report.tuned_config)
    for name in (ENCODER, MERGED):
        assert (again.output / name).read_bytes() == (tuned.output / name).read_bytes()


def test_the_counts_of_fusion_are_those_of_all_graphs(merged, tmp_path):
    folder, _, result = merged
    alone = [quantcli.fuse(folder / x, None, dry_run=True).report.fusion for x in (ENCODER, MERGED)]
    assert result.report.fusion.nodes_before == sum(x.nodes_before for x in alone)
    assert len({x.rule for x in result.report.fusion.rules}) == len(result.report.fusion.rules)


def test_float16_graphs_are_loaded_as_they_are_written(merged, tmp_path, monkeypatch):
    loaded, load = [], ort.InferenceSession

    def noting(content, *arguments, **options):
        loaded.append(getattr(content, "name", None))
        return load(content, *arguments, **options)

    monkeypatch.setattr(ort, "InferenceSession", noting)
    settings = {"bits": "float", "float_type": "float16", "max_samples": 30}
    report = quantcli.calibrate(merged[0], merged[1], tmp_path / "x", **settings).report
    assert {ENCODER, MERGED} <= set(loaded) and 0 < report.task.kl < 1e-3


def test_a_decoder_needs_its_first_token(tmp_path):
    folder, text = export(tmp_path / "model", ENCODER, MERGED)
    (folder / "generation_config.json").unlink()
    with pytest.raises(ModelError, match="decoder_start_token_id"):
        quantcli.calibrate(folder, text, tmp_path / "x")


@pytest.mark.parametrize(
    ("names", "steps"), [((ENCODER, MERGED), "calibrate"), (("model.onnx",), "[fuse, calibrate]")]
)
def test_a_batchs_job_takes_a_folder(tmp_path, names, steps):
    folder, _ = export(tmp_path / "tiny" / "model", *names)
    entry = f"model: tiny/model, data: tiny/text.txt, steps: {steps}, config: {{effort: fast}}"
    (tmp_path / "jobs.yaml").write_text(f"jobs: {{{entry}}}")
    (job,), out = read_jobs(tmp_path / "jobs.yaml"), tmp_path / "out"
    out.mkdir()
    receipt = run_steps(job, out, out, 1)
    assert (job.name, receipt.outcome.status) == ("tiny", "passed")
    assert {f"model/{name}" for name in (*names, "tokenizer.json")} <= set(receipt.outputs)
    assert ".quantcli" not in (out / "report.json").read_text()
    before = inputs_hash(job)
    spoil(folder / names[-1], "q")
    assert None is not inputs_hash(job) != before


def test_a_batch_replaces_a_jobs_earlier_folder(tmp_path):
    export(tmp_path / "model", "model.onnx")
    arguments, models = ["batch", str(tmp_path / "j.yaml"), "-o", str(tmp_path / "out")], []
    for bits in (8, 16):
        config = f"{{effort: fast, bits: {{weights: {bits}}}}}"
        entry = f"name: a, model: model, data: text.txt, config: {config}"
        (tmp_path / "j.yaml").write_text(f"jobs: {{{entry}}}")
        assert CliRunner().invoke(main, arguments).exit_code == 0
        models.append((tmp_path / "out/a/model/model.onnx").read_bytes())
    assert models[0] != models[1]
