import html
import io
import json
import re
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from rich.console import Console

import quantcli
from quantcli import Report
from quantcli.config.gates import Gates
from quantcli.evaluate.baseline import baseline_of
from quantcli.reports import charts, terminal
from quantcli.reports.blocks import Histogram, Profile, share, visible
from quantcli.reports.document import page_of
from quantcli.reports.formats import write_report
from tests import tasks
from tests.reports.browser import CHROMIUM, chromium
from tests.reports.examples import STORED, named, stored, with_change

HOSTILE = [
    "</title></script><script>document.title='x'</script><img src=x onerror=alert(1)>",
    "\"' onmouseover='x' ]]> &amp; {{ 7 * 7 }}",
    "[bold red]a[/nothing] :smile: [link=file:///x]b",
    "a|b `c` *d* _e_ ~~f~~ [g](h) ![i](j) \\| $k$ @team #1 https://example.com",
    "\x1b[2J\x1b]0;x\x07\x00\r\n# line\u202e\u2028\x9b\uffff",
    "1. 層é",
]


def written(report, folder, suffix):
    write_report(report, folder / f"report{suffix}")
    return (folder / f"report{suffix}").read_text("utf-8")


def on_screen(report, width, height, verbose=False):
    size = {"width": width, "height": height}
    screen = Console(file=io.StringIO(), **size, force_terminal=True, color_system=None)
    terminal.show_page(page_of(report), screen, verbose)
    return screen.file.getvalue()


class Parsed(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.structure, self.texts = [], []
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.structure.append((tag, [name for name, _ in attributes]))

    def handle_data(self, text):
        self.texts.append(text.replace("\N{ZERO WIDTH SPACE}", ""))


def as_page(name, folder, suffix):
    text = written(with_change(named(name), name), folder, suffix)
    if suffix == ".md":
        text = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(text)
    return Parsed(text)


@pytest.mark.parametrize("suffix", [".html", ".md"])
@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_name_changes_the_text_of_a_page_and_nothing_else(name, suffix, tmp_path):
    page = as_page(name, tmp_path, suffix)
    assert page.structure == as_page("plain", tmp_path, suffix).structure
    assert visible(name) in page.texts and visible(name) + "2" in page.texts


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_name_is_text_in_the_other_formats(name, tmp_path, capsys):
    report = with_change(named(name), name)
    terminal.show_report(report, verbose=True)
    for stream in capsys.readouterr():
        assert visible(name) in stream and stream.replace("\n", "").isprintable()
    case = ElementTree.fromstring(written(report, tmp_path, ".xml")).find(".//testcase")
    assert case.get("name") == f"min_sqnr_db on {visible(name)}"
    assert json.loads(written(report, tmp_path, ".json"))["gates"][0]["output"] == name


def test_json_is_strict_whatever_the_report_holds(tmp_path):
    report = named("caf\udce9.onnx").model_copy(update={"size_ratio": float("inf")})
    parsed = json.loads(written(report, tmp_path, ".json"), parse_constant=pytest.fail)
    assert (parsed["size_ratio"], parsed["reference"]["path"]) == (None, "caf?.onnx")


def test_markdown_mentions_nobody_and_fits_a_comment(tmp_path):
    text = written(named("@team/#12/https://example.com/" * 2, layers=2000), tmp_path, ".md")
    assert not re.search(r"@team|#12|https://", text)
    assert len(text) < 65_536 and "40 of 2000" in text


def test_junit_has_a_case_for_each_gate(tmp_path):
    root = ElementTree.fromstring(written(named("y"), tmp_path, ".xml"))
    for element in (root, root.find("testsuite")):
        assert [element.get(key) for key in ("tests", "failures", "errors")] == ["2", "1", "0"]
    failed, passed = root.iter("testcase")
    assert failed.find("failure").get("message") == "measured 39.99999, limit 40"
    assert passed.find("failure") is None
    ungated = stored().model_copy(update={"gates": ()})
    assert ElementTree.fromstring(written(ungated, tmp_path, ".xml")).get("tests") == "1"


@pytest.mark.parametrize(("width", "height"), [(80, 24), (100, 30), (200, 60)])
def test_a_large_model_fits_one_screen_and_verbose_lists_it_all(width, height):
    name = "/encoder/layer/attention/output/dense/MatMul_"
    report = named(name, layers=300, outputs=20)
    shown = on_screen(report, width, height)
    assert len(shown.splitlines()) < height and max(map(len, shown.splitlines())) <= width
    assert all(
        part in shown for part in ("Size", "Drift", "FAIL\n", "Layers", "in float", "FAILED")
    )
    everything = on_screen(report, width, height, verbose=True)
    assert all(f"{name}{index} " in everything for index in range(300))


def test_a_tall_screen_gets_more_rows_and_warnings_take_their_share():
    page, heights = page_of(named("layer", layers=9)), []
    for below in (0, 10):
        screen = Console(file=io.StringIO(), width=80, height=32, force_terminal=True)
        terminal.show_page(page, screen, below=below)
        heights.append(screen.file.getvalue().count("\n"))
    assert heights[1] < 22 < heights[0] < 32


def test_a_stream_that_cannot_encode_a_name_still_gets_the_report(monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr("sys.stdout", stream)
    terminal.show_report(named("層"))
    assert b"\\u5c64" in stream.buffer.getvalue()


def fields(value, prefix=""):
    if isinstance(value, dict):
        return {f for k, v in value.items() for f in {prefix + k} | fields(v, f"{prefix}{k}.")}
    return {f for item in value for f in fields(item, prefix)} if isinstance(value, list) else set()


def test_a_version_1_report_is_still_read_and_none_of_its_fields_is_gone(tmp_path):
    old = json.loads(STORED.read_text("utf-8"))
    assert old["schema_version"] == 1
    assert fields(old) <= fields(json.loads(written(stored(), tmp_path, ".json")))
    baseline = baseline_of(Gates(baseline=STORED))
    assert baseline.drift.outputs[0].sqnr_db == old["drift"]["outputs"][0]["sqnr_db"]


def test_the_schema_is_documented():
    manual = (Path(__file__).parents[2] / "docs" / "reports.md").read_text("utf-8")
    shapes = Report.model_json_schema()["$defs"]
    names = {*Report.model_fields}
    for record in (
        "DriftRecord",
        "OutputDrift",
        "PartRecord",
        "KernelRecord",
        "Verdict",
        "TaskRecord",
        "LatencyRecord",
    ):
        names |= set(shapes[record]["properties"])
    assert [name for name in names if not re.search(rf"[`.]{name}(\[\])?`", manual)] == []


def test_a_little_clipping_is_not_shown_as_none():
    assert [share(x).text for x in (None, 0, 2e-6, 0.5)] == ["-", "0.00%", "<0.01%", "50.00%"]


def test_charts_put_more_error_higher_and_the_range_in_its_place():
    bars = charts.profile_chart(Profile("", [("a", 40), ("b", 12), ("c", 200), ("d", -200)])).bars
    assert [bar.name for bar in sorted(bars, key=lambda bar: bar.height)] == list("cabd")
    assert [bar.worst for bar in bars] == [False, False, False, True]
    assert charts.histogram_chart(Histogram("", "", [1, 5], (-1, 3), (0, 2))).chosen == (60, 180)
    assert charts.histogram_chart(Histogram("", "", [0], (0, 0), (0, 0))).chosen == (0, 0)


PROBE = """<iframe src="report.html" style="width: 1100px" onload="
  const page = this.contentDocument;
  const table = [...page.querySelectorAll('table')].find(t => t.innerText.includes('input scale'));
  const column = () => [...table.tBodies[0].rows].map(row => Number(row.cells[1].textContent));
  const click = () => (table.querySelectorAll('th button')[1].click(), column());
  document.querySelector('pre').textContent = JSON.stringify({
    up: click(), down: click(), title: page.title,
    verdict: page.querySelector('.verdict').innerText,
    bars: page.querySelectorAll('.profile rect').length,
    range: page.querySelector('.chosen').getBoundingClientRect().width,
    loaded: this.contentWindow.performance.getEntriesByType('resource').length,
    overflow: page.documentElement.scrollWidth > page.documentElement.clientWidth,
  });
"></iframe><pre></pre>"""


@pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not on PATH")
def test_the_page_in_a_browser(tmp_path):
    written(named(HOSTILE[0], layers=20), tmp_path, ".html")
    (tmp_path / "probe.html").write_text(PROBE)
    shown = chromium(
        "--allow-file-access-from-files", "--dump-dom", (tmp_path / "probe.html").as_uri()
    )
    found = json.loads(html.unescape(re.search("<pre>(.*)</pre>", shown)[1]))
    assert found["up"] == [7 * i + 5 for i in range(20)] == found["down"][::-1]
    assert found["title"].startswith("quantcli") and HOSTILE[0] in found["verdict"]
    assert (found["bars"], found["loaded"], found["overflow"]) == (20, 0, False)
    assert found["range"] > 0


PICTURES = """<iframe src="report.html" width="1200" onload="
const page = this.contentDocument, all = s => [...page.querySelectorAll(s)];
const drawn = s => all(s).filter(x => x.naturalWidth ?? x.offsetWidth).length;
document.body.innerHTML = `<pre>${['.picture img', '.mask', '.box'].map(drawn)}</pre>`
"></iframe>"""


@pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not on PATH")
@pytest.mark.parametrize(
    ("make", "task"),
    [(tasks.yolo, "detection"), (lambda: tasks.mask(1, "Sigmoid"), "segmentation")],
)
def test_the_changed_samples_are_drawn_in_a_browser(tmp_path, make, task):
    source = make().save(tmp_path)
    report = quantcli.calibrate(
        source, tmp_path / "calib", tmp_path / "q.onnx", bits=4, task=task, show_samples=True
    ).report
    write_report(report, tmp_path / "report.html")
    (tmp_path / "probe.html").write_text(PICTURES)
    shown = chromium(
        "--allow-file-access-from-files", "--dump-dom", (tmp_path / "probe.html").as_uri()
    )
    pictures, masks, boxes = map(int, re.search(r"<pre>([\d,]+)</pre>", shown)[1].split(","))
    sides = [side for x in report.task.changed for side in (x.before, x.after)]
    assert pictures - masks == len(sides) > 0
    assert (masks, boxes) == (sum(bool(x.mask) for x in sides), sum(len(x.boxes) for x in sides))
    for suffix in (".md", ".xml"):
        write_report(report, tmp_path / f"r{suffix}")
        assert f"{report.task.agreement:.1%}" in (tmp_path / f"r{suffix}").read_text("utf-8")
