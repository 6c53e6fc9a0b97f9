"""The exceptions that the command line shows without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """A mistake in a user's files or settings. The message names the cause and the remedy."""


class Damaged(UserError):
    """A file that we wrote is no longer what we wrote."""


def name_a_few(names: Iterable[object], limit: int = 3) -> str:
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - limit:,} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the closest names, or nothing if none is close."""
    close = difflib.get_close_matches(name, list(known))
    return f"Did you mean {' or '.join(close)}?" if close else ""
