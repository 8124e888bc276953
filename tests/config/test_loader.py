import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quantcli.config import yaml_file
from quantcli.config.loader import config_as_json, config_in, dump_config, load_config
from quantcli.config.resolve import resolve
from quantcli.config.schema import Config
from quantcli.system.errors import ConfigError

CONTRACT = """\
quantize_op_types: [Conv, Gemm, MatMul, Gather]
bits: 8
threshold: 6.0
observer: auto
activation_dtype: uint8
granularity: channel
mode: smart
effort: balanced
target: ort-cpu
exclude: ["/head/*"]
overrides:
  - {match: "/encoder/layer.0/*", bits: 16}
gates: {min_sqnr_db: 20, min_top1_agreement: 0.99, max_size_ratio: 0.3}
"""
PADDLE = """\
quantize_op_types: [lookup_table]
lookup_table: {quantize_type: log, quantize_bits: 8, dtype: int8, threshold: 0.5}
"""


@pytest.fixture
def load(tmp_path):
    def load(content: str | bytes) -> Config:
        path = tmp_path / "c.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path)

    return load


def test_the_documented_config_suits_calibrate(load):
    config = resolve(load(CONTRACT), "calibrate")
    assert config.quantize_op_types == ("Conv", "Gemm", "MatMul", "Gather")
    assert config.overrides[0].bits.activations == 16
    assert config.gates.max_size_ratio == 0.3


def test_a_paddleslim_config_works_as_written(load):
    section = resolve(load(PADDLE), "quant-embedding").operators["lookup_table"]
    assert (section.codec, section.bits.weights, section.threshold) == ("log", 8, 0.5)


@pytest.mark.parametrize(
    "content",
    [
        CONTRACT.encode("utf-8-sig"),
        CONTRACT.encode("utf-16"),
        CONTRACT.encode("utf-16-be"),
        CONTRACT.replace("\n", "\r\n"),
        CONTRACT.replace("\n", " \t\n\n"),
        CONTRACT.replace(": ", ":\N{NO-BREAK SPACE}"),
        CONTRACT.upper().replace("/HEAD", "/head").replace("/ENCODER/LAYER", "/encoder/layer"),
        CONTRACT.lower(),
        CONTRACT.replace('["/head/*"]', "/head/*").replace("bits: 8", "bits: '8'"),
        "---\n" + CONTRACT + "fusion:\n# nothing yet\n",
    ],
    ids=range(10),
)
def test_files_as_people_save_them_read_the_same(load, content):
    assert load(content) == load(CONTRACT)


def test_scalars_follow_yaml_1_2(load):
    config = load("threshold: 1e-3\nexclude: [no, on, 12, 007, 1:30, 2024-01-01]")
    assert config.threshold == 0.001
    assert config.exclude == ("no", "on", "12", "007", "1:30", "2024-01-01")


def test_an_empty_file_is_the_defaults(load):
    assert load("# nothing\n") == Config()


def test_anchors_and_merges(load):
    config = load("Conv: &wide {bits: 16, threshold: 2}\nGemm: {<<: *wide, threshold: 3}")
    assert (config.operators["Gemm"].bits.weights, config.operators["Gemm"].threshold) == (16, 3)


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("treshold: 1", 2, "Did you mean 'threshold'?"),
        ("gates:\n  min_sqnr: 1", 3, "gates.min_sqnr: unknown key. Did you mean 'min_sqnr_db'?"),
        ("quantize_op_types:\n- Conv\n- MatMull", 4, "Did you mean 'MatMul'?"),
        ("quantize_op_types: []", 2, "at least 1"),
        ("lookup_tabel: {}", 2, "Did you mean 'lookup_table'?"),
        ("observer: entropi", 2, "Did you mean 'entropy'?"),
        ("observer: KL", 2, "Did you mean 'entropy'?"),
        ("bits: 7", 2, "not one of 4, 8, 16"),
        ("bits: true", 2, "not one of 4, 8, 16"),
        ("threshold: -1", 2, "greater than 0"),
        ("threshold: .nan", 2, "number"),
        ("threshold: true", 2, "not a number"),
        ("gates: 3", 2, "should be a mapping"),
        ("version: 2", 2, "not one of 1"),
        ("seed: 1", 2, "repeated; it is also on line 1"),
        ("Seed: 1", 2, "repeated"),
        ("Conv: {}\nconv: {}", 3, "repeated"),
        ("overrides:\n- match: a\n  bits: 4\n- bits: 4", 5, "overrides[1].match: this key is req"),
        ("overrides:\n- match: a", 3, "changes nothing"),
        ("Conv:\n  bitz: 4", 3, "Conv.bitz: unknown key. Did you mean 'bits'?"),
        ("Conv:\n  codec: log", 3, "no effect on Conv"),
        ("Add:\n  bits: {weights: 4}", 3, "no weights"),
        ("Gather:\n  observer: mse", 3, "no effect on Gather"),
        ("quantize_op_types: Conv\nGemm: {bits: 4}", 3, "not in `quantize_op_types`"),
        ("observer:\n  name: mse\n  percentile: 99", 4, "no effect with the observer mse"),
        ("observer: {name: pact, percentile: 99}", 2, "no effect"),
        ("lookup_table:\n  quantize_bits: 8\n  dtype: int16", 4, "int16 does not have the 8 bits"),
        ("lookup_table:\n  dtype: float", 3, "not one of int4, int8, int16"),
        ("lookup_table:\n  threshold: 1\n  quantize_type: lag", 4, "Did you mean 'log'?"),
        ("lookup_table:\n  quantise_type: log", 3, "Did you mean 'quantize_type'?"),
        ("lookup_table:\n  codec: row\n  quantize_type: log", 4, "sets the same thing"),
        ("gates:\n\tmin_sqnr_db: 1", 3, "not tabs"),
        ("exclude: */head", 2, "Quote a pattern"),
        ("cache: !!python/name:os.getcwd ''", 2, "not supported"),
        ("exclude: [caf\udce9]", 2, "UTF-8"),
    ],
)
def test_a_fault_names_its_file_line_and_remedy(load, text, line, words):
    with pytest.raises(ConfigError) as caught:
        load(f"seed: 0\n{text}\n".encode(errors="surrogateescape"))
    assert f"c.yaml:{line}: " in str(caught.value)
    assert words in str(caught.value)


def test_paths_are_relative_to_the_file(tmp_path, monkeypatch):
    folder = tmp_path / "mes modèles"
    folder.mkdir()
    (folder / "c.yaml").write_text(
        "cache: c\ndata: {labels: ../l.csv}\ngates: {metrics: {function: 'm.py:f', min: 0}}"
    )
    monkeypatch.chdir(tmp_path)
    folder = Path(folder.name)
    config = load_config(folder / "c.yaml")
    assert (config.cache, config.data.labels) == (folder / "c", folder / "../l.csv")
    assert config.gates.metrics[0].function == f"{folder / 'm.py'}:f"


def test_a_config_inside_another_file_keeps_its_lines(tmp_path):
    (tmp_path / "jobs.yaml").write_text("jobs:\n- name: a\n  config:\n    bitz: 4\n")
    with pytest.raises(ConfigError, match=r"jobs\.yaml:4: bitz"):
        config_in(yaml_file.read_yaml(tmp_path / "jobs.yaml"), ("jobs", 0, "config"))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("#" * (yaml_file.MAX_BYTES + 1), "over the limit"),
        ("exclude: " + "[" * 5000, "nested"),
        ("exclude: &a [*a]", "inside itself"),
        ("&a {<<: *a}", "inside itself"),
        (
            "k0: &a0 [x]\n" + "".join(f"k{i}: &a{i} [{f'*a{i - 1},' * 9}]\n" for i in range(1, 10)),
            "aliases expanded",
        ),
        ("- a list", "key: value"),
        ("\x01\x02", "right file"),
    ],
    ids=["size", "depth", "cycle", "merge-cycle", "aliases", "list", "binary"],
)
def test_limits_and_files_that_are_no_config(load, text, words):
    with pytest.raises(ConfigError, match=words):
        load(text)


def test_a_missing_file_or_a_folder(tmp_path):
    for path in (tmp_path / "none.yaml", tmp_path):
        with pytest.raises(ConfigError, match="Cannot read"):
            load_config(path)


@settings(max_examples=40)
@given(st.lists(st.text(min_size=1) | st.sampled_from(["no", "1e3", "~", "*", "<<", "1.10"])))
def test_a_dump_loads_back_equal(tmp_path_factory, names):
    path = tmp_path_factory.mktemp("dump") / "c.yaml"
    config = resolve(
        {"Gather": {"quantize_type": "log"}, "threshold": 1e-7, "data": {"image": "imagenet"}},
        "calibrate",
        overrides=[{"match": name, "bits": {"activations": "float"}} for name in names],
        cache=path.parent / "cache",
    )
    path.write_text(dump_config(config, path.parent))
    loaded = load_config(path)
    assert loaded == config
    assert all(override.bits.model_fields_set == {"activations"} for override in loaded.overrides)


@pytest.mark.parametrize(
    ("text", "command"), [(CONTRACT, "calibrate"), (PADDLE, "quant-embedding"), ("", "fuse")]
)
def test_the_resolved_form_is_json_that_the_command_takes(load, text, command):
    config = resolve(load(text), command)
    assert resolve(json.loads(json.dumps(config_as_json(config))), command) == config


@settings(max_examples=200)
@given(st.data())
def test_a_damaged_file_is_read_or_refused(tmp_path_factory, data):
    content = bytearray((CONTRACT + PADDLE.split("\n")[1]).encode())
    pieces = st.binary(max_size=3) | st.sampled_from([c.encode() for c in "[]{}:,&*!|>?-\"'\n\\%"])
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.integers(0, len(content)))
        content[start : start + data.draw(st.integers(0, 8))] = data.draw(pieces)
    path = tmp_path_factory.getbasetemp() / "damaged.yaml"
    path.write_bytes(content)
    try:
        assert isinstance(resolve(path, "calibrate"), Config)
    except ConfigError as error:
        assert "damaged.yaml" in str(error)


KEYS = st.sampled_from(
    [*Config.known_keys()[:36], "name", "match", "weights", "image", "resize", "dtype", "labels"]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | KEYS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=5,
)


@settings(max_examples=300)
@given(st.dictionaries(KEYS, VALUES, min_size=1, max_size=2))
def test_any_value_under_any_key_is_read_or_refused(mapping):
    try:
        assert isinstance(resolve(mapping, "calibrate"), Config)
    except ConfigError as error:
        assert str(error)
