"""Steps that a signal must not cut in two."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_STOPPING = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A signal that would stop the process takes effect at the end of the block."""
    if threading.current_thread() is not threading.main_thread():  # where handlers run
        yield
        return
    received: list[int] = []
    try:
        with ExitStack() as restoring:
            for number in (getattr(signal, name) for name in _STOPPING if hasattr(signal, name)):
                if (handler := signal.getsignal(number)) not in (None, signal.SIG_IGN):
                    restoring.callback(signal.signal, number, handler)
                    signal.signal(number, lambda caught, _: received.append(caught))
            yield
    finally:
        for number in received:
            signal.raise_signal(number)
