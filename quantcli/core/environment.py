"""Environment variables for the libraries, in processes that are quantcli's own."""

# onnxruntime's official builds otherwise report to Microsoft, and leave a file in TMPDIR.
NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1"}

# BLAS adds in another order for each number of threads, which moves the rounding of weights.
SERIAL_BLAS = dict.fromkeys(
    ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1"
)
