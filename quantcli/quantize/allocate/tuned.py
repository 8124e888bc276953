"""The config that gives a tuned model again without a search."""

from collections.abc import Mapping
from typing import Any

from quantcli.config.matching import exact
from quantcli.config.quantization import Methods, Override
from quantcli.config.schema import Config
from quantcli.evaluate.job import Job
from quantcli.quantize.allocate.allocation import Allocation
from quantcli.quantize.allocate.budget import has_aim, mixes_widths
from quantcli.quantize.allocate.regions import Region
from quantcli.targets.scheme import FLOAT, Scheme


def tuned_config(job: Job, allocation: Allocation) -> Config:
    config, model = job.config, job.model
    exclude, overrides = list(config.exclude), list(config.overrides)
    methods = {}
    for name, part in allocation.parts.items():
        exclude += [model.prefix(name) + exact(node) for node in sorted(part.floats.unfolded)]
        used = allocation.methods(name)
        methods[model.driver.name_of(name)] = Methods(**{k: k in used for k, _ in config.methods})
    for region, scheme in allocation.assignment.items():
        patterns = [
            model.prefix(region.part) + exact(x) for x in (*region.names, *region.operators)
        ]
        if scheme == FLOAT:
            exclude += patterns
        else:
            keys = _keys(region, scheme, config)
            overrides += [Override.model_validate({"match": x, **keys}) for x in patterns]

    update: dict[str, Any] = {"graph_methods": methods}
    if not model.has_parts:
        update = {"methods": methods[model.main.path.name]}
    return _settled(config, update, exclude, overrides)


def joined_config(job: Job, members: Mapping[str, tuple[Config, Config]]) -> Config:
    """For a recording, from the config of each of its models before and after the search."""
    config = job.config
    exclude, overrides, methods = list(config.exclude), list(config.overrides), {}
    for part, (given, tuned) in members.items():
        prefix = job.model.prefix(part)
        exclude += [prefix + pattern for pattern in tuned.exclude if pattern not in given.exclude]
        overrides += [
            override.model_copy(update={"match": prefix + override.match})
            for override in tuned.overrides[len(given.overrides) :]
        ]
        methods[job.model.driver.name_of(part)] = tuned.methods
    return _settled(config, {"graph_methods": methods}, exclude, overrides)


def _settled(
    config: Config, update: dict[str, Any], exclude: list[str], overrides: list[Override]
) -> Config:
    """With these keys, and with every search switched off."""
    if exclude:
        update["exclude"] = tuple(dict.fromkeys(exclude))
    if overrides:
        update["overrides"] = tuple(overrides)
    if mixes_widths(config):
        update["mixed_widths"] = False
    if has_aim(config):
        update["float_layers"] = False
    tuned = config.model_copy(update=update)
    tuned.model_fields_set.discard("tune")
    return tuned


def _keys(region: Region, scheme: Scheme, config: Config) -> dict[str, Any]:
    if scheme.split:
        return {"codec": "split"}
    if region.table:
        return {"bits": {"weights": scheme.weight_bits}}
    bits = {"weights": scheme.weight_bits, "activations": scheme.activation_bits or "float"}
    if scheme.at_load or config.decode_at_load:
        return {"bits": bits, "decode_at_load": scheme.at_load}
    return {"bits": bits}
