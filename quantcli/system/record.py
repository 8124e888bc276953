"""The base of everything that a report or a summary holds."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)
