"""Labels that are given by the name of their class."""

import re
import unicodedata
from functools import cached_property
from pathlib import Path

from quantcli.data.piece import Reading
from quantcli.system.errors import DataError, did_you_mean

# As numpy.savetxt and pandas write one too, but not 1.000, which may be a thousand.
_NUMBER = r"[-+]?\d{1,9}([.,](\d{1,2}|\d{4,20}))?|\d([.,]\d{1,20})?[eE]\+?0?\d"


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name).casefold()).strip()


class Classes:
    """The model's list of classes is read only if a label needs it."""

    def __init__(self, reading: Reading) -> None:
        self._reading = reading

    @cached_property
    def _numbers(self) -> dict[str, list[int]]:
        """ImageNet lists several names for a class, with commas between them."""
        whole: dict[str, list[int]] = {}
        parts: dict[str, list[int]] = {}
        for number, name in enumerate(self._reading.companions.classes[0]):
            whole.setdefault(_plain(name), []).append(number)
            for part in dict.fromkeys(map(_plain, name.split(","))):
                parts.setdefault(part, []).append(number)
        return parts | whole

    def named(self, name: str) -> int | None:
        """None unless exactly one class has that name."""
        found = self._numbers.get(_plain(name), [])
        if len(found) != 1:
            return None
        remark = f"Class names are those in {self._reading.companions.classes[1]}."
        if remark not in self._reading.remarks:
            self._reading.remarks.append(remark)
        return found[0]

    def number(self, label: str, path: Path, line: int) -> int:
        if re.fullmatch(_NUMBER, label) and (number := float(label.replace(",", "."))).is_integer():
            return int(number)
        if (found := self.named(label)) is not None:
            return found
        names, where = self._reading.companions.classes
        also = (
            f", or the name of one class in {where}.{did_you_mean(label, names)}" if names else "."
        )
        # Text from the data stays out of logs, and the line says where it is.
        figure = f" {label!r}" if re.fullmatch(r"[-+\d.,%]{0,20}", label) else ""
        raise DataError(
            f"{path}:{line}: the label{figure} is not a class number{also} "
            "Give the index of the model's output for that class, in plain digits. If these are "
            "scores and not classes, remove or rename them: no labels are needed."
        )
