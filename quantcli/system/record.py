"""The base of everything that a report or a summary holds."""

from collections.abc import Sequence
from typing import Any, Self

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    @classmethod
    def joined_fields(cls, records: Sequence[Self]) -> dict[str, Any]:
        """For a model of several graphs: the fields that are neither listed nor the first one's."""
        return {}
