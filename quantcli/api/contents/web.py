"""A folder for transformers.js, in which each run adds a variant of the model."""

import json
from collections.abc import Collection
from pathlib import Path

from quantcli.api.contents.loaders import ForLoaders
from quantcli.api.loader_files import declare_external_data
from quantcli.api.report import ClientRecord, Report
from quantcli.data.companions import CONFIG, read_json
from quantcli.graph.load import read
from quantcli.model.layout import WHOLE, Layout, plain_name
from quantcli.runtime.decoding import CACHED_DECODER, DECODER, ENCODER
from quantcli.system import files
from quantcli.system.errors import InputError, ModelError
from quantcli.targets.target import Client

# What each variant in the folder was made from, so that those of two models are never mixed.
ORIGINS, VERSION = "quantcli-variants.json", 1
_USUAL_NAME = "model"


class ForWeb(ForLoaders):
    def __init__(self, model: Path, layout: Layout, output: Path, client: Client) -> None:
        super().__init__(model, layout, output)
        if CACHED_DECODER in layout:
            raise ModelError(
                f"{model} has a decoder in two files, and transformers.js loads only a merged one. "
                "Export decoder_model_merged.onnx."
            )
        self._client, self._stems = client, _stems(layout)
        self.graphs = {k: Path("onnx", f"{x}{client.suffix}.onnx") for k, x in self._stems.items()}
        self.data_names = {part: f"{graph.name}_data" for part, graph in self.graphs.items()}

        config = files.file_hash(model / CONFIG) if (model / CONFIG).is_file() else ""
        own = {
            graph.name: {
                "stem": self._stems[part],
                "graph": read(layout[part]).digest(),
                "config": config,
            }
            for part, graph in self.graphs.items()
        }
        self._origins, self._own = _read_origins(output), own

    def _is_of_this_model(self, origin: dict[str, str]) -> bool:
        """Graphs of other names, such as CLIP's two towers, belong to it if the config is equal."""
        return all(
            origin["config"] == own["config"] and (origin["stem"] != own["stem"] or origin == own)
            for own in self._own.values()
        )

    def _staying(self) -> dict[str, dict[str, str]]:
        earlier = self._origins.items()
        return {k: x for k, x in earlier if k not in self._own and self._is_of_this_model(x)}

    def keeps(self, name: str) -> bool:
        """The other variants, with their data and their tuned configs."""
        graphs = self._staying()
        return any(name.startswith(f"onnx/{Path(graph).stem}.") for graph in graphs)

    def names(self) -> list[Path]:
        return [*super().names(), Path(ORIGINS)]

    def complete(self, staged: Path, report: Report) -> Report:
        self._origins = _read_origins(self.output)  # another run may have ended meanwhile
        report = super().complete(staged, report)
        variants = self._staying() | self._own
        content = {"version": VERSION, "variants": variants}
        files.write_atomic(staged / ORIGINS, json.dumps(content, indent=2, sort_keys=True) + "\n")
        warnings = list(report.warnings)
        if gone := sorted(self._origins.keys() - variants.keys()):
            warnings.append(f"{', '.join(gone)} came from another model, and had to be removed.")
        if not (staged / CONFIG).exists():
            warnings.append(f"transformers.js needs a {CONFIG}, and the model's folder has none.")
        stem = self._stems.get(WHOLE, _USUAL_NAME)
        client = ClientRecord.of(self._client, None if stem == _USUAL_NAME else stem)
        return report.model_copy(update={"warnings": tuple(warnings), "client": client})

    def declare(self, staged: Path, has_data: Collection[str]) -> None:
        earlier = [x for x in self._staying() if (self.output / "onnx" / f"{x}_data").exists()]
        declare_external_data(staged / CONFIG, sorted([*has_data, *earlier]), is_for_web=True)


def _stems(layout: Layout) -> dict[str, str]:
    """The names that the client asks for. It takes any other only by `model_file_name`."""
    if ENCODER in layout:
        return {ENCODER: "encoder_model", DECODER: "decoder_model_merged"}
    if DECODER in layout:
        return {DECODER: _USUAL_NAME}
    return {WHOLE: plain_name(layout[WHOLE]).stem}


def _read_origins(folder: Path) -> dict[str, dict[str, str]]:
    if not (folder / ORIGINS).is_file():
        return {}
    content = read_json(folder / ORIGINS)
    try:
        if content["version"] > VERSION:
            raise InputError(f"{folder} is from a newer quantcli. Upgrade this one.")
        return {
            name: {key: str(origin[key]) for key in ("stem", "graph", "config")}
            for name, origin in content["variants"].items()
            if (folder / "onnx" / name).is_file()
        }
    except (LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{folder / ORIGINS} is damaged. Choose another folder.") from error
