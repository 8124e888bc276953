"""Handing freed memory back to the system."""

import ctypes
import gc
import sys


def release(thorough: bool = False) -> None:
    """glibc keeps what other threads have freed, which can be as much as a whole model."""
    if thorough:
        gc.collect()
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.malloc_trim(0)
