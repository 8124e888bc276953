import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quantcli.batch.expand import read_jobs
from quantcli.batch.summary import share
from quantcli.system.errors import ConfigError
from tests.batch.project import JOBS

MATRIX = """\
defaults:
  data: calib
  timeout: 5
  config: {observer: mse, seed: 3, gates: {min_sqnr_db: 20, min_cosine: 0.9}}
matrix:
  models:
    - {model: a/model.onnx}
    - {model: b.onnx, timeout: 7, config: {bits: 16, gates: {min_sqnr_db: 30}}}
  configs:
    fast: {effort: fast}
    Low: configs/low.yaml
jobs:
  - {name: tidy, model: b.onnx, steps: fuse}
"""


@pytest.fixture
def read(tmp_path):
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs" / "low.yaml").write_text("bits: 4\ncache: here\n")
    (tmp_path / "configs" / "bad.yaml").write_text("bits: 8\nefort: fast\n")

    def read(text, encoding="utf-8"):
        (tmp_path / "jobs.yaml").write_bytes(text.encode(encoding))
        return read_jobs(tmp_path / "jobs.yaml")

    return read


def test_the_matrix_beats_the_job_which_beats_the_defaults(read, tmp_path):
    jobs = {job.name: job for job in read(MATRIX)}
    assert list(jobs) == ["a-fast", "a-Low", "b-fast", "b-Low", "tidy"]
    assert [job.timeout for job in jobs.values()] == [5, 5, 7, 7, 5]
    assert jobs["a-fast"].data == tmp_path / "calib"
    fast, low, tidy = (jobs[name].steps[0].config for name in ("b-fast", "b-Low", "tidy"))
    assert (fast.bits.weights, fast.effort, fast.observer.name) == (16, "fast", "mse")
    assert (low.bits.weights, low.cache) == (4, tmp_path / "configs" / "here")
    assert (low.gates.min_sqnr_db, low.gates.min_cosine) == (30, 0.9)
    assert tidy.model_fields_set == {"seed", "gates"}


def test_a_jobs_config_is_its_last_steps_and_its_gates_judge_the_whole(read):
    (job,) = read("""
        jobs:
          - model: m.onnx
            data: d
            steps: [{command: quant-embedding, config: {bits: 4}}, calibrate]
            config: {threshold: 6, seed: 1, gates: {min_sqnr_db: 20, max_size_ratio: 0.3}}
    """)
    tables, layers, whole = (step.config for step in job.steps)
    assert (tables.bits.weights, tables.threshold, tables.seed) == (4, None, 1)
    assert (layers.bits.weights, layers.threshold) == (8, 6)
    assert tables.gates.model_fields_set == set()
    assert layers.gates.model_fields_set == {"min_sqnr_db"}
    assert (whole.gates.min_sqnr_db, whole.gates.max_size_ratio) == (20, 0.3)


def test_defaults_about_data_pass_over_jobs_that_have_no_use_for_them(read):
    jobs = read("""
        defaults: {model: m.onnx, config: {holdout: 0.3, cache: kept, max_samples: 9}}
        jobs:
          - {name: held-out, data: d}
          - {name: given, data: d, eval_data: e}
          - {name: weights, config: {bits: {activations: float}}}
          - {name: dynamic, config: {activation_scales: dynamic}}
    """)
    keys = [job.steps[0].config.model_fields_set & {"holdout", "cache"} for job in jobs]
    assert keys == [{"holdout", "cache"}, {"cache"}, set(), set()]


def test_a_name_as_macos_stores_it(read):
    (job,) = read("jobs: {model: cafe\N{COMBINING ACUTE ACCENT}.onnx, data: d}")
    assert job.name == "caf\N{LATIN SMALL LETTER E WITH ACUTE}"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it_reads_the_same(read, encoding):
    untidy = MATRIX.replace("\n", "\r\n").replace("config:", "Config:").replace("fuse", "FUSE")
    assert read(untidy.replace("matrix", "Matrix"), encoding) == read(MATRIX)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("timeout: 5", "timout: 5", r"jobs.yaml:3: defaults.timout.*'?timeout"),
        ("timeout: 7", "timeout: -1", r"jobs.yaml:8: .*timeout"),
        ("observer: mse", "obsever: mse", r"jobs.yaml:4: .*observer"),
        ("effort: fast", "effort: fsat", r"jobs.yaml:10: .*fast"),
        ("steps: fuse", "steps: fuze", r"jobs.yaml:13: .*fuse"),
        ("steps: fuse", "steps: fuse, config: {bits: 4}", r"jobs.yaml:13: .*no effect in fuse"),
        ("low.yaml", "bad.yaml", r"bad.yaml:2: .*effort"),
        ("low.yaml", "none.yaml", r"jobs.yaml:11: .*no file"),
        ("name: tidy", "name: A-FAST", r"jobs.yaml:13: .*also called"),
        ("name: tidy", "name: ../up", r"jobs.yaml:13: .*cannot name a folder"),
        ("name: tidy", "name: junit.xml", r"jobs.yaml:13: .*summary file"),
        ("    fast:", "    a/b:", r"cannot name a folder"),
        ("tidy, model: b.onnx", "tidy", r"jobs.yaml:13: .*needs a `model`"),
        ("  data: calib\n", "", r"jobs.yaml:6: .*needs `data`"),
        ("defaults:", "version: 2\ndefaults:", r"jobs.yaml:1: version"),
        (MATRIX[MATRIX.index("matrix") : MATRIX.index("jobs")], "", r"jobs.yaml:4: .*any job"),
        (MATRIX, f"```yaml\n{MATRIX}```", r"jobs.yaml:1: .*code block"),
        (MATRIX, "", "has no jobs"),
    ],
    ids=lambda text: text[:20],
)
def test_a_fault_is_named_with_its_line(read, old, new, message):
    with pytest.raises(ConfigError, match=message):
        read(MATRIX.replace(old, new))


@settings(max_examples=100)
@given(st.data())
def test_a_damaged_file_is_read_or_refused(read, data):
    words = data.draw(st.sampled_from([MATRIX, JOBS])).split(" ")
    index = data.draw(st.sampled_from([i for i, word in enumerate(words) if word]))
    junk = data.draw(st.sampled_from(["", "[]", "[[1]]", "{}", "7", "null", "true", '"\\0"', "-"]))
    words[index] = junk + words[index][len(words[index].rstrip(",}\n")) :]
    try:
        assert all(job.steps for job in read(" ".join(words)))
    except ConfigError as error:
        assert ".yaml" in str(error)


@pytest.mark.parametrize("count", [1, 2, 7])
def test_shards_cover_every_job_once(read, count):
    jobs = read(MATRIX)
    dealt = [job.name for index in range(count) for job in share(jobs, (index + 1, count))]
    assert sorted(dealt) == sorted(job.name for job in jobs)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--shard", "3/2"], "I/N"),
        (["--shard", "0/2"], "I/N"),
        (["--merge", "{root}", "--shard", "1/2"], "runs no job"),
        (["--merge", "{root}"], "no shard's summary"),
        (["--report", "{root}/summary.txt"], "format"),
        (["-o", "{root}/jobs.yaml"], "Cannot write"),
        (["-o", "{root}/net/calib"], "among the data"),
        (["-o", "{root}"], "is an input"),
    ],
)
def test_bad_usage_is_refused_before_any_job(project, flags, message):
    project.write("jobs: [{model: net/model.onnx, data: net/calib}]")
    before = sorted(project.root.rglob("*"))
    result = project.run(*(flag.format(root=project.root) for flag in flags))
    assert result.exit_code == 2 and message in result.stderr
    assert sorted(project.root.rglob("*")) == before
