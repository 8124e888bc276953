"""Models on the Hugging Face Hub. This is the only code that uses the network."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from quantcli.model.layout import Layout, chosen_graphs
from quantcli.program.inside.identity import locations_in
from quantcli.system.errors import ModelError, QuantcliError
from quantcli.system.progress import step

# The files that loaders need, given the folder so far, its graphs, and all that it could have.
Needed = Callable[[Path, Collection[Path], Collection[Path]], Iterable[Path]]


def fetch(name: str, wanted: Sequence[str], prefers_merged: bool, needed: Needed) -> Path:
    """The folder in huggingface_hub's cache, with the chosen graphs and what goes with them."""
    hub = _library()
    repository, _, revision = name.removeprefix("hf://").partition("@")
    if not re.fullmatch(r"[\w.-]+/[\w.-]+", repository):
        raise ModelError(
            f"{name} names no model. Write hf://OWNER/NAME, or hf://OWNER/NAME@REVISION."
        )
    if hub.constants.HF_HUB_OFFLINE:
        with _explained(name, hub):
            return Path(hub.snapshot_download(repository, revision=revision or None))

    with _explained(name, hub), step(f"Fetching {name}"):
        info = hub.model_info(repository, revision=revision or None)
        listed = [Path(file.rfilename) for file in info.siblings or ()]
        layout: Layout = chosen_graphs(name, listed, wanted, prefers_merged)
        fetched: set[Path] = set()

        def download(file: Path) -> Path:
            fetched.add(file)
            # By the revision's name, so that the cache can also be found offline.
            path = hub.hf_hub_download(repository, file.as_posix(), revision=revision or None)
            return Path(path).parents[len(file.parts) - 1]

        for graph in layout.values():
            folder = download(graph)
            for file in (graph.parent / x for x in locations_in(str(folder / graph))):
                if file in listed:
                    download(file)
        graphs, offered = [folder / x for x in layout.values()], {folder / x for x in listed}
        # Some of these files name further ones.
        while missing := {x.relative_to(folder) for x in needed(folder, graphs, offered)} - fetched:
            for file in sorted(missing):
                download(file)
    return folder


def _library() -> Any:
    try:
        import huggingface_hub.constants
        import huggingface_hub.utils
    except ImportError as error:
        raise ModelError(
            "hf:// needs huggingface_hub. Install quantcli with the extra `hub`."
        ) from error
    return huggingface_hub


@contextmanager
def _explained(name: str, hub: Any) -> Iterator[None]:
    try:
        with hub.utils.disable_progress_bars():
            yield
    except QuantcliError:
        raise
    except Exception as error:  # the errors of its HTTP library share no base class with its own
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404):
            raise ModelError(
                f"The Hub does not give {name} (status {status}). Check the name and the revision. "
                "For a private or gated model, set HF_TOKEN."
            ) from error
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise QuantcliError(
            f"Cannot fetch {name}: {cause}. Check the network, or give a folder on this machine."
        ) from error
