"""Each page's `sh` blocks are run in order, in a copy of the repository's examples."""

import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
from click.testing import CliRunner

from quantcli.cli.main import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PROGRAM = re.compile(r"(?:\.venv/bin/)?quantcli(?=\s)")
# Installing and testing are not this test's to repeat.
FILE_COMMANDS = ("mkdir", "cp", "cat", "echo", "printf")


def commands(page):
    """Lines that call quantcli, and those beside them that prepare files."""
    for block in re.findall(r"^ *```sh\n(.*?)^ *```", page.read_text("utf-8"), re.M | re.S):
        lines = [line.strip() for line in block.replace("\\\n", " ").splitlines()]
        if any(map(PROGRAM.match, lines)):
            yield from (x for x in lines if PROGRAM.match(x) or x.startswith(FILE_COMMANDS))


def execute(line):
    """The exit code and the output; a shell is started only for a line that needs one."""
    if PROGRAM.match(line) and not re.search(r"[|<>$&;*]", line.partition(" #")[0]):
        result = CliRunner().invoke(main, shlex.split(line, comments=True)[1:])
        return result.exit_code, result.output
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    command = ["bash", "-o", "pipefail", "-c", line.removeprefix(".venv/bin/")]
    done = subprocess.run(command, env=os.environ | {"PATH": path}, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize("page", [p for p in PAGES if any(commands(p))], ids=lambda p: p.name)
def test_the_commands_work_as_shown(page, tmp_path, monkeypatch):
    for folder in ("sample_models", "configs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    for line in commands(page):
        stated = re.search(r"#.*\bexits (\d)", line)
        code, output = execute(line)
        assert code == (int(stated[1]) if stated else 0), f"{line}\n{output}"


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.S)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors_of(target), f"{file}#{anchor}"


def test_the_python_example(tmp_path, monkeypatch, capsys):
    shutil.copytree(ROOT / "sample_models" / "lenet", tmp_path / "sample_models" / "lenet")
    monkeypatch.chdir(tmp_path)
    manual = (ROOT / "docs" / "commands.md").read_text("utf-8")
    exec(re.search(r"```python\n(.*?)```", manual, re.S)[1], {})
    assert capsys.readouterr().out.startswith("True out")


def test_every_flag_is_in_the_manual():
    text = "".join(page.read_text("utf-8") for page in PAGES)
    flags = {
        max(flag.opts, key=len)
        for name in main.list_commands(None)
        for flag in main.get_command(None, name).params
    }
    assert [flag for flag in flags if flag.startswith("--") and flag not in text] == []
