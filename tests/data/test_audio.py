import json

import numpy as np
import pytest
import soundfile

import quantcli
from quantcli.config.resolve import resolve
from quantcli.data import audio, sound
from quantcli.data.open import open_for
from quantcli.runtime.session import load
from quantcli.system.errors import ConfigError, DataError
from tests.data.specs import labels_in, opened, spec
from tests.nets import Net

WAVE = spec("audio", "batch", "samples")


def tone(seconds, rate, hertz=440):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(int(seconds * rate)) / rate)


@pytest.mark.parametrize(
    ("name", "rate", "subtype", "channels"),
    [
        ("a.wav", 16000, "PCM_16", 1),
        ("a.WAV", 44100, "PCM_24", 2),
        ("a.wav", 8000, "FLOAT", 1),
        ("é b.flac", 48000, "PCM_16", 2),
    ],
)
def test_any_rate_width_and_number_of_channels_gives_the_same_wave(
    tmp_path, name, rate, subtype, channels
):
    soundfile.write(tmp_path / name, np.tile(tone(0.5, rate)[:, None], channels), rate, subtype)
    (batch,) = opened(tmp_path, WAVE, spec("sr", dtype="i8"))
    assert batch.feeds["audio"].shape == (1, 8000) and batch.feeds["sr"] == 16000
    np.testing.assert_allclose(batch.feeds["audio"][0, 99:-99], tone(0.5, 16000)[99:-99], atol=2e-3)


def test_a_fixed_length_cuts_and_pads_and_folders_are_classes(tmp_path):
    for label, seconds in enumerate((0.3, 2.1)):
        (tmp_path / str(label)).mkdir()
        soundfile.write(tmp_path / str(label) / "a.wav", tone(seconds, 16000), 16000)
    batches = opened(tmp_path, spec("x", 1, 1, 16000), spec("attention_mask", 1, 16000, dtype="i8"))
    assert labels_in(batches) == [0, 1, 1] and batches.clips.tolist() == [0, 1, 1]
    assert [batch.feeds["attention_mask"].sum() for batch in batches] == [4800, 16000, 16000]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda x: b"", "not a readable"),
        (lambda x: x[:20], "not a readable"),
        (lambda x: b"<html>" + x, "not a readable"),
        (lambda x: x[:44], "holds no sound"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, damage, message):
    soundfile.write(path := tmp_path / "a.wav", tone(0.1, 16000), 16000)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(DataError, match=f"a.wav.*{message}"):
        opened(tmp_path, WAVE)


@pytest.mark.parametrize("name", ["a.wav", "a.flac"])
def test_any_changed_or_missing_bytes_give_samples_or_a_data_error(tmp_path, name):
    soundfile.write(path := tmp_path / name, tone(0.05, 16000), 16000)
    content, rng, refused = path.read_bytes(), np.random.default_rng(0), 0
    for trial in range(60):
        changed = bytearray(content[: rng.integers(1, len(content))] if trial % 3 == 0 else content)
        changed[rng.integers(min(len(changed), 60))] = rng.integers(256)
        path.write_bytes(changed)
        try:
            assert all(np.isfinite(x.feeds["audio"]).all() for x in opened(tmp_path, WAVE))
        except DataError:
            refused += 1
    assert 0 < refused < 60


def test_the_limits(tmp_path, monkeypatch):
    soundfile.write(tmp_path / "a.wav", tone(1, 16000), 16000)
    monkeypatch.setattr(audio, "MAX_FRAMES", 50)
    with pytest.raises(DataError, match="over 50 frames"):
        opened(tmp_path, WAVE, audio={"frame": 100})
    assert len(opened(tmp_path, WAVE, audio={"frame": 100}, max_samples=20)) == 20
    monkeypatch.setattr(sound, "MAX_VALUES", 15999)
    with pytest.raises(DataError, match="limit of 15,999 values"):
        opened(tmp_path, WAVE)


def test_whispers_features_put_a_tone_in_its_band(tmp_path):
    net = Net("mel")
    net.output(net.dense(net.input("input_features", ["batch", 80, 100]), 100, 8))
    source = net.save(tmp_path)
    saved = {"feature_extractor_type": "WhisperFeatureExtractor", "chunk_length": 1}
    soundfile.write(tmp_path / "a.wav", tone(0.5, 22050, 1000), 22050)
    with pytest.raises(DataError, match="takes features"):
        open_for(load(source), tmp_path / "a.wav", resolve(None, "calibrate"))
    source.with_name("preprocessor_config.json").write_text(json.dumps(saved))
    (batch,) = open_for(load(source), tmp_path / "a.wav", resolve(None, "calibrate"))
    (features,) = batch.feeds["input_features"]
    assert features[:, 20].argmax() == 26
    assert features[:, -1] == pytest.approx(features.max() - 2)


@pytest.mark.parametrize(
    "shape", [("batch", "frames", 80), ("batch", 80, "frames"), ("frames", 40), (1, "T", 257)]
)
def test_an_input_of_features_is_not_fed_raw_samples(tmp_path, shape):
    soundfile.write(tmp_path / "a.wav", tone(1, 16000), 16000)
    with pytest.raises(DataError, match="takes features"):
        opened(tmp_path, spec("x", *shape))


def test_floats_on_the_scale_of_integers_are_refused(tmp_path):
    soundfile.write(tmp_path / "a.wav", 32768 * tone(1, 16000), 16000, "FLOAT")
    with pytest.raises(DataError, match=r"a\.wav holds values up to 16384"):
        opened(tmp_path, WAVE)


def test_a_flac_file_needs_no_length_in_its_header(tmp_path):
    soundfile.write(path := tmp_path / "a.flac", tone(5, 16000), 16000)
    (whole,), content = opened(tmp_path, WAVE), bytearray(path.read_bytes())
    content[22:26] = bytes(4)
    path.write_bytes(content)
    np.testing.assert_array_equal(opened(tmp_path, WAVE)[0].feeds["audio"], whole.feeds["audio"])


def test_max_samples_draws_from_all_of_every_recording(tmp_path):
    for number in range(6):
        soundfile.write(tmp_path / f"{number}.wav", tone(10, 16000), 16000)
    sources = [x.source for x in opened(tmp_path, spec("x", 1, 1600), max_samples=12)]
    assert [source.split(".wav")[0][-1] for source in sources] == list("001122334455")
    assert [float(source.split()[-2]) >= 5 for source in sources] == [False, True] * 6


@pytest.mark.parametrize("file", ["preprocessor_config.json", "processor_config.json"])
def test_a_clip_is_normalised_by_its_own_samples_and_then_padded(tmp_path, file):
    net = Net("wav2vec")
    net.input("attention_mask", [1, 4000], dtype="i8")
    net.output(net.dense(net.input("input_values", [1, 4000]), 4000, 2))
    source = net.save(tmp_path)
    saved = {"feature_extractor_type": "Wav2Vec2FeatureExtractor", "sampling_rate": 8000}
    nested = {"feature_extractor": saved} if file.startswith("processor") else saved
    source.with_name(file).write_text(json.dumps(nested), "utf-8-sig")
    soundfile.write(tmp_path / "a.wav", 0.2 + tone(0.1, 8000), 8000)
    batches = open_for(load(source), tmp_path / "a.wav", resolve(None, "calibrate"))
    (wave,), (mask,) = (batches[0].feeds[x] for x in ("input_values", "attention_mask"))
    assert (wave[:800].mean(), wave[:800].std()) == pytest.approx((0, 1), abs=1e-3)
    assert not wave[800:].any() and mask.sum() == 800 and file in batches.remarks[0]


def streaming(folder, fed="state", made="stateN"):
    """Its state adds up, and so does any error in it."""
    net = Net("stream")
    step = net.dense(net.input("x", [1, "samples"]), 64, 32)
    state = net.op("Add", net.input(fed, [1, 32]), step, out=made)
    net.output(net.op("Identity", state, out="y"), state)
    net.sizes["samples"] = [64]
    (folder / "wav").mkdir()
    for clip in range(8):
        noise = np.random.default_rng(clip).normal(0, 0.1, 64 * 40)
        soundfile.write(folder / "wav" / f"{clip}.wav", noise, 16000)
    return net.save(folder)


@pytest.mark.parametrize("states", [{}, {"before": "after"}])
def test_each_model_follows_its_own_state(tmp_path, states):
    source = streaming(tmp_path, *next(iter(states.items()), ()))
    config = {"data": {"audio": {"frame": 64}, "states": states}, "effort": "fast"}
    report = quantcli.calibrate(source, tmp_path / "wav", tmp_path / "o.onnx", config=config).report
    assert (report.drift.samples, report.drift.independent) == (40, 1)
    assert [output.state for output in report.drift.outputs] == [False, True]
    assert "its own state" in report.preprocessing[-1] and not report.alerts
    config = {"data": {"audio": {"frame": 64}, "states": states}}
    whole, first = (
        quantcli.compare(
            source, tmp_path / "o.onnx", tmp_path / "wav/0.wav", config=config, max_samples=n
        )
        for n in (40, 1)
    )
    errors = [x.report.drift.outputs[0].max_abs_error for x in (whole, first)]
    assert errors[0] > 4 * errors[1]


def test_a_stream_says_what_it_lacks(tmp_path):
    source = streaming(tmp_path)
    with pytest.raises(DataError, match=r"Set `data\.audio\.frame`"):
        quantcli.calibrate(source, tmp_path / "wav", tmp_path / "o.onnx")
    with pytest.raises(ConfigError, match=r"no output 'staten'\. Did you mean"):
        config = {"data": {"states": {"state": "staten"}}}
        quantcli.calibrate(source, tmp_path / "wav", tmp_path / "o.onnx", config=config)
