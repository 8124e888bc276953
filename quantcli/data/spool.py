"""Scratch space for data that can be read only once, or only from its start."""

import os
import shutil
from functools import cached_property
from typing import IO

from quantcli.core.files import writing
from quantcli.core.scratch import nameless_file


class Spool:
    """One nameless file, made when first needed, which goes with this object or the process."""

    @cached_property
    def file(self) -> IO[bytes]:
        return nameless_file(self)

    def append(self, content: IO[bytes]) -> int:
        """Copy `content` in, and return the offset at which it starts."""
        with writing("a scratch copy of the data (TMPDIR chooses the folder)"):
            offset = self.file.seek(0, os.SEEK_END)
            shutil.copyfileobj(content, self.file)
            self.file.flush()
        return offset
