"""What every part of the schema has in common."""

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    """An immutable mapping in which an unknown key is an error."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )
