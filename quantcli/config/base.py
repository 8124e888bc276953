"""What every part of the schema has in common: how a mapping that a person wrote is read."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationInfo, model_validator

from quantcli.system.errors import did_you_mean
from quantcli.system.hub_names import hub_name
from quantcli.system.user_code import parse_reference

S = TypeVar("S", bound="Section")

# What other tools call the same thing. Offered as hints, so that each has one name here.
_ELSEWHERE = {
    "kl": "entropy",
    "hist": "percentile",
    "naive": "min_max",
    "quantize_type": "codec",
    "quantize_bits": "bits",
}


class Misfit(ValueError):
    """A fault at `keys`, below the section that is being read."""

    def __init__(self, message: str, *keys: str | int) -> None:
        super().__init__(message)
        self.keys = keys


class Section(BaseModel):
    """An immutable mapping in which an unknown key is an error.

    Letter case does not matter in keys and choices, one item stands for a list of one, a key with
    no value is not set, and a `Path` is relative to the `folder` of the validation context.
    """

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _as_written(cls, given: Any, info: ValidationInfo) -> Any:
        if not isinstance(given, Mapping):
            return given
        read: dict[str, Any] = {}
        for key, value in given.items():
            name = str(key).lower()
            if name not in cls.model_fields:
                known = cls.known_keys()
                hint = _hint(name, known) or f" The keys here are {', '.join(known)}."
                raise Misfit(f"unknown key.{hint}", key)
            if name in read:
                raise Misfit("repeated in other letter case. Keep one.", key)
            read[name] = _value(value, cls.model_fields[name].annotation, info, (key,))
        return {name: value for name, value in read.items() if value is not None}

    @classmethod
    def known_keys(cls) -> list[str]:
        """The keys that a file may have here."""
        return list(cls.model_fields)


def merged(base: S, over: "Section") -> S:
    """`base` with every key of its own that `over` sets; sections merge, lists are replaced."""
    update = {}
    for name in over.model_fields_set & type(base).model_fields.keys():
        if (value := getattr(over, name)) is not None:
            update[name] = _merged_value(getattr(base, name), value)
    return base.model_copy(update=update)


def _merged_value(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merged_value(old.get(key), value) for key, value in new.items()}
    if not isinstance(old, Section) or type(old) is not type(new):
        return new
    # The options of one named method are not those of another.
    renamed = (
        "name" in new.model_fields_set & old.model_fields_set
        and vars(new)["name"] != vars(old)["name"]
    )
    return new if renamed else merged(old, new)


def _located(path: str | Path, info: ValidationInfo) -> Path:
    if hub_name(path):
        return Path(path)
    folder: Path = (info.context or {}).get("folder", Path())
    if "\0" in str(path) or not str(path):
        raise ValueError("this is not a path. Name a file or folder.")
    try:
        return folder / Path(path).expanduser()
    except RuntimeError:  # ~name, where there is no such user
        return folder / path


def _user_function(reference: str, info: ValidationInfo) -> str:
    parsed = parse_reference(reference)
    if parsed is None:
        raise ValueError(f"{reference!r} does not name a function. Write it as file.py:function.")
    return f"{_located(parsed[0], info)}:{parsed[1]}"


UserFunction = Annotated[str, AfterValidator(_user_function)]
"""`file.py:function`, the file being relative to the config."""


def _alternatives(annotation: Any) -> Iterator[Any]:
    origin = get_origin(annotation)
    if origin is Annotated:
        yield from _alternatives(get_args(annotation)[0])
    elif origin in (Union, UnionType):
        for member in get_args(annotation):
            yield from _alternatives(member)
    elif annotation is not NoneType:
        yield annotation


def _value(value: Any, annotation: Any, info: ValidationInfo, keys: tuple[str | int, ...]) -> Any:
    if value is None:
        return None
    types = list(_alternatives(annotation))
    choices = [choice for t in types if get_origin(t) is Literal for choice in get_args(t)]
    for choice in choices:
        if isinstance(value, str | int) and str(value).lower() == str(choice).lower():
            return choice
    if all(get_origin(t) is Literal for t in types):
        names = [str(choice) for choice in choices]
        hint = _hint(value, names) if isinstance(value, str) else ""
        raise Misfit(f"{shown(value)} is not one of {', '.join(names)}.{hint}", *keys)
    if isinstance(value, bool) and bool not in types and (int in types or float in types):
        raise Misfit(f"{shown(value)} is not a number. Give one.", *keys)
    if types == [str] and type(value) is int:  # old exporters name nodes by number
        return str(value)
    if types == [Path] and isinstance(value, str | Path):
        try:
            return _located(value, info)
        except ValueError as error:
            raise Misfit(str(error), *keys) from None
    if len(types) == 1 and get_origin(types[0]) is tuple and get_args(types[0])[-1] is ...:
        items = value if isinstance(value, list | tuple) else [value]
        item_type = get_args(types[0])[0]
        return [_value(item, item_type, info, (*keys, i)) for i, item in enumerate(items)]
    return value


def shown(value: Any) -> str:
    """A value, short and in YAML's spelling."""
    text = str(value).lower() if isinstance(value, bool) else repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def _hint(word: str, known: list[str]) -> str:
    renamed = _ELSEWHERE.get(word.lower())
    return did_you_mean(renamed if renamed in known else word, known)
