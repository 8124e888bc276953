"""The JSON Schema of a config file as people write it, for editors and linters."""

from typing import Any

from quantcli.config.effect import section_keys
from quantcli.config.operators import OPERATORS, PADDLE_DTYPES, TABLES
from quantcli.config.schema import Config

Schema = dict[str, Any]

# The sections that one value can stand for, and the key whose values those are.
_SHORTHAND = {"Bits": "weights", "Observer": "name", "Image": "preset"}


def json_schema() -> Schema:
    """It checks names, types and ranges; `config check` also checks how keys fit together."""
    schema = Config.model_json_schema()
    sections, top = schema["$defs"], schema["properties"]
    layer = sections.pop("LayerSettings")
    del top["operators"]
    operator_list = top["quantize_op_types"]["anyOf"][0]
    operator_list["items"] = {"enum": list(OPERATORS)}
    top.update({operator: _operator_section(operator, layer) for operator in OPERATORS})
    for section in (schema, *sections.values()):
        section["properties"] = {
            key: _as_written(value, key in section.get("required", ()))
            for key, value in section.get("properties", {}).items()
        }
    for name, key in _SHORTHAND.items():
        sections[name] = {"anyOf": [sections[name]["properties"][key], sections[name]]}
    heading = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "quantcli config",
    }
    return heading | {key: value for key, value in schema.items() if key != "title"}


def _operator_section(operator: str, layer: Schema) -> Schema:
    keys = {
        key: _as_written(value, required=False)
        for key, value in layer["properties"].items()
        if key in section_keys(operator)
    }
    if operator in TABLES:
        keys["quantize_type"] = keys["codec"]
        keys["quantize_bits"] = {"enum": list(PADDLE_DTYPES.values())}
        keys["dtype"] = {"enum": list(PADDLE_DTYPES)}
    return {
        "description": f"Settings for every {operator}.",
        "type": "object",
        "properties": keys,
        "additionalProperties": False,
    }


def _as_written(field: Schema, required: bool) -> Schema:
    """One item may stand for a list, and a key may be left without a value."""
    about = {key: field[key] for key in ("description", "default") if key in field}
    if isinstance(about.get("default"), dict):  # would spell out options that are not in effect
        del about["default"]
    own = {k: v for k, v in field.items() if k not in ("description", "default", "title")}
    forms = [form for form in own.get("anyOf", [own]) if form != {"type": "null"}]
    forms += [form["items"] for form in forms if "items" in form]
    return about | {"anyOf": forms if required else [*forms, {"type": "null"}]}
