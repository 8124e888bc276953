"""Where a command's models are on this machine, and what its report calls them."""

import json
import os
import re
from pathlib import Path

from quantcli.api.loader_files import loader_files
from quantcli.api.report import Report, Result
from quantcli.config.schema import Config
from quantcli.config.target import target_of
from quantcli.model.hub import fetch
from quantcli.model.layout import Layout, layout_of
from quantcli.system.errors import ModelError
from quantcli.system.hub_names import hub_name


class Sources:
    def __init__(self, config: Config) -> None:
        self._wanted = config.graphs
        # transformers.js loads a decoder only in its merged form.
        self._prefers_merged = target_of(config).client is not None
        self._names: dict[Path, str] = {}

    def local(self, model: str | os.PathLike[str]) -> Path:
        if name := hub_name(model):
            folder = fetch(name, self._wanted, self._prefers_merged, loader_files)
            self._names[folder] = name
            return folder
        path = Path(model)
        looks_published = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path.as_posix())
        if looks_published and path.suffix.lower() != ".onnx" and not os.path.lexists(path.parent):
            raise ModelError(
                f"{path} does not exist. For the model on the Hugging Face Hub, write hf://{path}."
            )
        return path

    def layout(self, path: Path) -> Layout:
        return layout_of(path, self._wanted, self._prefers_merged)

    def named(self, result: Result) -> Result:
        """With the names that the user gave, and no path into this machine's cache."""
        if not self._names:
            return result
        text = result.report.model_dump_json()
        for folder, name in self._names.items():
            text = text.replace(json.dumps(str(folder), ensure_ascii=False)[1:-1], name)
        return Result(Report.model_validate_json(text))
