"""The exceptions that the command line shows without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """A mistake in a user's files or settings. The message names the cause and the remedy."""


class Damaged(UserError):
    """A file that we wrote is no longer what we wrote."""


def name_a_few(names: Iterable[object], limit: int = 3) -> str:
    """Returns the first few names, and how many more there are."""
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - limit:,} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest


def counted(number: int, noun: str) -> str:
    """Returns a number with its noun, such as "1 house" or "2 houses"."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Returns a sentence that offers the closest names, or "" if none is close."""
    close = difflib.get_close_matches(name, list(known))
    return f"Did you mean {' or '.join(close)}?" if close else ""
