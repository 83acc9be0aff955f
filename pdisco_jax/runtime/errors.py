"""The one exception that the command line shows as a line and not as a traceback."""

import collections
import errno
from collections.abc import Iterable

# The cure for each fault that only writing meets.
WRITE_FAULTS = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "Make room, and run the same command again."),
    errno.EROFS: "Choose a folder that can be written.",
}


class UserError(Exception):
    """A mistake that the user can mend. The message names the cause and the cure."""


def some_of(names: Iterable[str], limit: int = 8) -> str:
    """Lists names briefly enough for a one-line message."""
    ordered = sorted(names)
    rest = f" and {len(ordered) - limit} more" if len(ordered) > limit else ""
    return ", ".join(ordered[:limit]) + rest


def repeated(names: Iterable[str]) -> list[str]:
    return [name for name, count in collections.Counter(names).items() if count > 1]
