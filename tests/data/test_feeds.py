import sys

import numpy as np
import pytest

from quantcli.data import feeds
from quantcli.system.errors import DataError
from tests.data.specs import labels_in, numbers_in, opened, spec

X = spec("x", "batch", 4)
ENDLESS = """\
import itertools
import numpy as np
from neighbour_of_feeds import WIDTH

def make():
    print("chatter")
    buffer = np.zeros((1, WIDTH))
    for number in itertools.count():
        buffer[:] = number
        yield {"x": buffer, "label": number}
"""


def test_a_function_runs_once_up_to_the_cap_and_can_be_reread(tmp_path, capsys):
    (tmp_path / "feeds.py").write_text(ENDLESS)
    (tmp_path / "neighbour_of_feeds.py").write_text("WIDTH = 4")
    batches = opened(f"{tmp_path}/feeds.py:make", X, max_samples=3)
    assert numbers_in(batches) == numbers_in(batches) == labels_in(batches) == [0, 1, 2]
    assert tuple(capsys.readouterr()) == ("", "chatter\n")
    assert str(tmp_path) not in sys.path


def test_an_endless_generator_is_refused(monkeypatch):
    monkeypatch.setattr(feeds, "MAX_FEEDS", 5)
    with pytest.raises(DataError, match="max_samples"):
        opened(({"x": np.zeros(4)} for _ in iter(int, 1)), X)


def test_scalars_empty_arrays_and_strings_survive_a_generator():
    feed = {"flag": np.True_, "past": np.zeros((1, 0)), "words": np.array(["é"], object)}
    inputs = spec("flag", dtype="?"), spec("past", "batch", "n"), spec("words", "batch", dtype="O")
    (batch,) = opened(iter([feed]), *inputs)
    assert {k: v.tolist() for k, v in batch.feeds.items()} == {
        k: v.tolist() for k, v in feed.items()
    }


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("def make():\n    yield 1 / 0", r"feeds\.py:2: ZeroDivisionError"),
        ("def make(:", "SyntaxError"),
        ("raise SystemExit(0)", "SystemExit"),
        ("def maker(): pass", "Did you mean 'maker'"),
        ("def make(): pass", "gave a NoneType"),
        ("def make(): return []", "no samples"),
        ("def make(): yield (1, 2)", "gave a tuple"),
        ("def make(): yield {'x': [[1], [1, 2]]}", "'x' is not an array"),
    ],
)
def test_a_fault_in_the_users_code_is_bad_data(tmp_path, code, words):
    (tmp_path / "feeds.py").write_text(code)
    with pytest.raises(DataError, match=words):
        opened(f"{tmp_path}/feeds.py:make", X)


def test_code_runs_only_when_it_is_named(tmp_path):
    (tmp_path / "feeds.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    for source in (tmp_path, tmp_path / "feeds.py"):
        with pytest.raises(DataError, match=r"file\.py:function"):
            opened(source, X)
    assert not (tmp_path / "ran").exists()
