import pytest

from quantcli.data.table import read_table

LONG = "a dog " * 40_000 + "barks"


@pytest.mark.parametrize(
    ("content", "cells"),
    [
        ('text\n"a dog\na cat"\n"a"\n', [["a dog\na cat"], ["a"]]),
        ('text\nyes, no; so\n"Hi" she said\n', [["yes, no; so"], ['"Hi" she said']]),
        (f"text,label\n{LONG},1\n", [[LONG, "1"]]),
        ('label;text\n1;"a, b;\nc"\n', [["1", "a, b;\nc"]]),
    ],
    ids=["lines", "punctuation", "long", "semicolons"],
)
def test_cells_that_are_long_or_span_lines(tmp_path, content, cells):
    (tmp_path / "t.csv").write_text(content)
    assert [row.cells for row in read_table(tmp_path / "t.csv", ["text"])][1:] == cells
