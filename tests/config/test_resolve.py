import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantcli.config.matching import check_patterns, exact, matches, settings_for
from quantcli.config.resolve import resolve
from quantcli.system.errors import ConfigError


def test_options_beat_the_file_which_beats_the_defaults():
    file = {"bits": 16, "effort": "fast", "gates": {"min_sqnr_db": 10, "max_size_ratio": 0.5}}
    config = resolve(file, "calibrate", bits="4", effort=None, gates={"min_sqnr_db": 30})
    assert (config.bits.weights, config.effort, config.mode) == (4, "fast", "smart")
    assert (config.gates.min_sqnr_db, config.gates.max_size_ratio) == (30, 0.5)
    assert config.model_fields_set == {"bits", "effort", "gates"}


def test_options_that_are_not_given_set_nothing():
    assert not resolve(None, "fuse", bits=None, tune={"enabled": None}).model_fields_set


def test_another_observer_drops_the_options_of_the_first():
    file = {"observer": {"name": "percentile", "percentile": 99}}
    assert resolve(file, "calibrate", observer="mse").observer.model_fields_set == {"name"}
    assert resolve(file, "calibrate", observer="percentile").observer.percentile == 99


def test_a_fault_in_an_option_is_not_blamed_on_the_file(tmp_path):
    (tmp_path / "c.yaml").write_text("seed: 1\nmode: full\n")
    with pytest.raises(ConfigError, match=r"c\.yaml:2: mode: has no effect in fuse"):
        resolve(tmp_path / "c.yaml", "fuse")
    with pytest.raises(ConfigError, match=r"^bits: has no effect in fuse"):
        resolve(tmp_path / "c.yaml", "fuse", bits=4)


@pytest.mark.parametrize(
    ("command", "config", "key"),
    [
        ("compare", {"fusion": {"disable": "gelu"}}, "fusion"),
        ("fuse", {"Conv": {"bits": 4}}, "Conv"),
        ("quant-embedding", {"observer": "mse"}, "observer"),
        ("quant-embedding", {"bits": {"weights": 4, "activations": 8}}, "bits.activations"),
        ("quant-embedding", {"quantize_op_types": ["Gather", "Conv"]}, "quantize_op_types[1]"),
        ("quant-embedding", {"Conv": {"bits": 4}}, "Conv"),
        ("quant-embedding", {"overrides": {"match": "a", "observer": "mse"}}, "overrides[0].obs"),
        ("calibrate", {"quantize_op_types": "Conv", "codec": "log"}, "codec"),
        ("calibrate", {"tune": {"time_limit": 5}}, "tune.time_limit"),
        ("calibrate", {"bits": {"activations": "float"}, "threshold": 1}, "threshold"),
        ("calibrate", {"activation_scales": "dynamic", "observer": "mse"}, "observer"),
        ("calibrate", {"activation_scales": "dynamic", "bits": 16}, "activation_scales"),
        ("calibrate", {"MatMul": {"block_size": 32}}, "MatMul.block_size"),
        ("calibrate", {"target": "symmetric", "activation_dtype": "uint8"}, "activation_dtype"),
        ("calibrate", {"fusion": {"runtime_operators": True}}, "fusion.runtime_operators"),
    ],
)
def test_a_key_that_would_be_ignored_is_an_error(command, config, key):
    with pytest.raises(ConfigError) as caught:
        resolve(config, command)
    assert str(caught.value).startswith(key)


def test_one_number_gives_the_bits_of_a_table():
    assert resolve({"bits": 4}, "quant-embedding").bits.weights == 4


def test_a_layer_inherits_what_its_section_and_overrides_leave_out():
    config = resolve(
        {
            "bits": 16,
            "observer": {"name": "pact", "steps": 5},
            "Conv": {"threshold": 2, "granularity": "tensor"},
            "overrides": [
                {"match": "/a/*", "bits": {"weights": 4}, "threshold": 3},
                {"match": "*/last", "threshold": 4, "observer": {"l2": 0.5}},
            ],
        },
        "calibrate",
    )
    layer = settings_for(config, ["weight", "/a/last"], ["Conv"])
    assert (layer.bits.weights, layer.bits.activations) == (4, 16)
    assert (layer.threshold, layer.granularity) == (4, "tensor")
    assert (layer.observer.name, layer.observer.steps, layer.observer.l2) == ("pact", 5, 0.5)
    assert settings_for(config, ["/b"], ["Gemm"]) == config


@pytest.mark.parametrize(
    ("command", "section", "threshold"),
    [("calibrate", {}, None), ("calibrate", {"threshold": 1}, 1), ("quant-embedding", {}, 6)],
)
def test_which_threshold_a_table_gets(command, section, threshold):
    config = resolve({"threshold": 6, "lookup_table": section}, command)
    assert settings_for(config, ["table"], ["Gather", "lookup_table"]).threshold == threshold


NAMES = st.text("a*?[]!-/", max_size=5)


@given(NAMES, NAMES)
def test_any_name_can_be_named_alone(name, other):
    assert matches(name, name) and matches(exact(name), name)
    assert matches(exact(name), other) == (other in (name, exact(name)))


@pytest.mark.parametrize(
    ("pattern", "meant"),
    [("/haed/*", "/head/*"), ("/head/Gem", "/head/Gem*"), ("/stem/conv", "/stem/Conv")],
)
def test_a_pattern_that_fits_nothing_gets_its_line_and_a_hint(tmp_path, pattern, meant):
    (tmp_path / "c.yaml").write_text(f"exclude:\n- /stem/*\n- {pattern}\n")
    with pytest.raises(ConfigError) as caught:
        check_patterns(
            resolve(tmp_path / "c.yaml", "calibrate"), {"": ["/stem/Conv", "/head/Gemm"]}
        )
    assert "c.yaml:3: exclude[1]" in str(caught.value)
    assert f"Did you mean {meant!r}?" in str(caught.value)
