"""The "did you mean" of error messages."""

from collections.abc import Iterable
from difflib import get_close_matches


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that names the closest known word; or nothing."""
    by_lower = {name.lower(): name for name in known}
    close = get_close_matches(word.lower()[:200], by_lower, n=1)
    return f" Did you mean {by_lower[close[0]]!r}?" if close else ""
