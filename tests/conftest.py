import os

from hypothesis import HealthCheck, settings

from quantcli.system.threads import NO_TELEMETRY, SERIAL_BLAS

# On models this small, more threads only spin.
os.environ.update(NO_TELEMETRY | SERIAL_BLAS)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
