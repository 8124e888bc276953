"""Keeping the layout of this machine out of what may be published."""

import os
import re
import sys
from pathlib import Path


def without_machine_paths(text: str, *folders: Path) -> str:
    """`text`, such as a traceback, with paths that start in Python's folders or in `folders` cut.

    What is left of each leads from that folder.
    """
    known = {str(x) for x in (*sys.path, Path(__file__).parents[2], *folders)}
    starts = sorted((x for x in known if Path(x).is_absolute() and Path(x).name), key=len)
    either = "|".join(re.escape(start + os.sep) for start in reversed(starts))
    return re.sub(rf"(?<![\w./])(?:{either})", "", text)
