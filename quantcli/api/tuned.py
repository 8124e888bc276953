"""The config that `--tune` leaves beside its model."""

from pathlib import Path

from quantcli.config.loader import dump_config
from quantcli.config.schema import Config
from quantcli.system import seals

_HEADER = (
    "# Written by `quantcli calibrate --tune`. With the same data it gives the same model.\n"
    f"# {seals.BLANK}\n"
)


def tuned_config_of(model: Path) -> Path:
    return model.with_suffix(".tuned.yaml")


def write_tuned_config(config: Config, path: Path, final_folder: Path) -> None:
    """Its paths lead from the folder that it ends up in."""
    seals.write_sealed(path, _HEADER + dump_config(config, final_folder))
