"""What the loaders of a model's folder read besides its graphs.

A folder may also hold data, credentials and notes, so a file is known by name or is left out.
"""

import copy
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from quantcli.data import companions
from quantcli.data.companions import (
    CONFIG,
    GENAI_CONFIG,
    MAX_BYTES,
    MODULES,
    read_json,
    read_settings,
)
from quantcli.system.errors import ModelError
from quantcli.system.files import read_text, write_atomic

NAMES = (
    *companions.NAMES,
    # transformers, optimum, transformers.js and onnxruntime-genai
    *("video_preprocessor_config.json", "audio_processor_config.json", "chat_template.json"),
    *("target_vocab.json", "entity_vocab.json", "vocab-src.json", "vocab-tgt.json"),
    *("bpe.codes", "dict.txt", "spm.model", "spm_char.model", "sentencepiece.model", "tekken.json"),
    # sentence-transformers
    *("sentence_bert_config.json", "config_sentence_transformers.json"),
    # sherpa-onnx and PaddleOCR
    *("tokens.txt", "lexicon.txt", "inference.yml"),
)
# A module of sentence-transformers such as Dense runs outside the graph, on weights of its own.
_MODULE_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_JS_CONFIG, _EXTERNAL = "transformers.js_config", "use_external_data_format"


def loader_files(
    folder: Path, graphs: Collection[Path], offered: Collection[Path] | None = None
) -> list[Path]:
    """Those that `folder` has, or those of the `offered` that it should have."""
    places = dict.fromkeys((folder, *(graph.parent for graph in graphs)))
    wanted = [graph.with_name(f"{graph.name}.json") for graph in graphs]  # as Piper's voices have
    for place in places:
        templates = place / "additional_chat_templates"
        wanted += [place / name for name in NAMES]
        beside = (x for x in offered or templates.glob("*") if x.parent == templates)
        wanted += [x for x in beside if x.suffix == ".jinja"]
        wanted += [*_modules(place), *_genai_files(place), *_code(place)]
    return sorted({x for x in wanted if (x.is_file() if offered is None else x in offered)})


def _inside(folder: Path, name: Any, stated_in: str) -> Path:
    if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts:
        raise ModelError(
            f"{folder / stated_in} names {name!r}, which is no place in the model's folder. "
            "Mend it, or give -o FILE.onnx to write the graph alone."
        )
    return folder / name


def module_folders(folder: Path) -> dict[Path, str]:
    """The places that sentence-transformers' list of modules names, with each module's type."""
    listed = read_json(folder / MODULES) if (folder / MODULES).is_file() else []
    modules = (x for x in listed if isinstance(x, dict)) if isinstance(listed, list) else ()
    return {_inside(folder, x.get("path", ""), MODULES): str(x.get("type")) for x in modules}


def _modules(folder: Path) -> Iterator[Path]:
    for place, kind in module_folders(folder).items():
        yield from (place / name for name in NAMES)
        if place != folder and not kind.endswith("Transformer"):
            yield from (place / name for name in _MODULE_WEIGHTS)


def _settings(path: Path) -> dict[str, Any]:
    return read_settings(path if path.is_file() else None)


def _genai_files(folder: Path) -> Iterator[Path]:
    model = _settings(folder / GENAI_CONFIG).get("model")
    for part in model.values() if isinstance(model, dict) else ():
        if isinstance(part, dict) and "config_filename" in part:
            yield _inside(folder, part["config_filename"], GENAI_CONFIG)


def _code(folder: Path) -> set[Path]:
    """The modules that a config's `auto_map` names, and those that they import. None is run."""
    configs = (CONFIG, companions.TOKENIZER_CONFIG, companions.PREPROCESSOR)
    classes = json.dumps([_settings(folder / name).get("auto_map") for name in configs])
    pending, found = re.findall(r'"(\w+)\.\w+"', classes), set[Path]()
    while pending:
        path = folder / f"{pending.pop()}.py"
        if path not in found:
            found.add(path)
            source = read_text(path, MAX_BYTES, ModelError) if path.is_file() else ""
            pending += re.findall(r"^\s*from \.(\w+) import", source, re.MULTILINE)
    return found


def data_name(folder: Path, graph: Path) -> str:
    """What the folder's loader takes a graph's external data to be called.

    optimum and transformers.js fetch NAME.onnx_data. torch and onnxruntime-genai write
    NAME.onnx.data, and a folder of theirs keeps that.
    """
    dotted = graph.with_name(f"{graph.name}.data")
    if dotted.is_file() and _JS_CONFIG not in _settings(folder / CONFIG):
        return dotted.name
    return f"{graph.name}_data"


def declare_external_data(
    config: Path, has_data: Collection[str], is_for_web: bool = False
) -> None:
    """Make a config.json tell transformers.js which graphs, by name, have external data.

    It must not ask for caches in float16 either, since a result keeps the original's inputs.
    """
    has_section = isinstance(_settings(config).get(_JS_CONFIG), dict)
    if not (has_section or (is_for_web and has_data and config.is_file())):
        return
    content = read_json(config)
    before = copy.deepcopy(content)
    own = content[_JS_CONFIG] = content[_JS_CONFIG] if has_section else {}
    stale = (_EXTERNAL, "kv_cache_dtype") if is_for_web else (_EXTERNAL,)
    by_device = own.get("device_config")
    for section in (own, *(by_device.values() if isinstance(by_device, dict) else ())):
        for key in stale if isinstance(section, dict) else ():
            section.pop(key, None)
    if has_data:
        own[_EXTERNAL] = dict.fromkeys(has_data, 1)
    if content != before:
        write_atomic(config, json.dumps(content, indent=2, ensure_ascii=False) + "\n")
