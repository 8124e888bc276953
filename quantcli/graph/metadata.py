"""What exporters write into a model's metadata."""

from contextlib import suppress

import onnx_ir as ir
import yaml

_CLASS_KEYS = ("names", "classes", "labels", "class_names", "id2label")
_LONGEST = 1 << 20


def class_names(model: ir.Model) -> tuple[str, ...]:
    """In the order of the outputs. They may be a list, a mapping from numbers, or plain text."""
    text = next(filter(None, map(model.metadata_props.get, _CLASS_KEYS)), "")[:_LONGEST].strip()
    if not text.startswith(("[", "{")):
        return tuple(name.strip() for name in text.split("\n" if "\n" in text else ",") if text)
    with suppress(yaml.YAMLError, ValueError, TypeError, RecursionError):
        names = yaml.load(text, yaml.BaseLoader)  # JSON and Python's repr both are YAML
        listed = names if isinstance(names, list) else [names[k] for k in sorted(names, key=int)]
        return tuple(name if isinstance(name, str) else "?" for name in listed)
    return ()
