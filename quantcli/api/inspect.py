"""`quantcli inspect`."""

from typing import Any

from quantcli.api.conclude import conclude
from quantcli.api.inspection import describe
from quantcli.api.job import PathLike, open_job
from quantcli.api.measure import open_candidate
from quantcli.api.report import Result
from quantcli.config.resolve import resolve
from quantcli.core.errors import ModelError
from quantcli.drift.record import Measurements


def inspect(model: PathLike, **settings: Any) -> Result:
    """Describe `model`, even one that this onnxruntime cannot load."""
    with open_job("inspect", model, None, resolve(None, "inspect", **settings)) as job:
        kernels, warnings = None, []
        with open_candidate(job.source.model, None, job.runtime) as loaded:
            try:
                kernels = loaded.finish()
            except ModelError as error:
                warnings.append(str(error))
        measured, found = Measurements(kernels=kernels), describe(job.source.model)
        return Result(conclude(job, None, measured, warnings=warnings, inspection=found))
