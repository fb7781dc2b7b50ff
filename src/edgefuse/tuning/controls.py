"""`configure()`: the settings that a program may change as it runs."""

from contextlib import AbstractContextManager, ExitStack
from typing import Any

from edgefuse.backends.fields import parse_fields
from edgefuse.core import settings


def configure(
    *, tune: bool | None = None, schedule: str | None = None, cache_bytes: int | None = None
) -> AbstractContextManager[Any]:
    """Change settings for the process, or for one block in a `with` statement. None of them changes a result.

    tune: False runs the built-in rule's schedule, and neither reads nor writes stored choices.
    schedule: pins fields, as `report()` prints them ("panel=32 tile=0"); "auto" lets go again.
    cache_bytes: the bound on the graphs that `patch()` remembers; by default a quarter of memory.
    """
    if tune is not None and not isinstance(tune, bool):
        raise TypeError(f"tune must be True or False, but is {tune!r}")
    if schedule is not None and not isinstance(schedule, str):
        raise TypeError(f'schedule must be text such as "panel=32 tile=0", but is {schedule!r}')
    if schedule is not None and schedule != "auto":
        parse_fields(schedule)
    if cache_bytes is not None and not (isinstance(cache_bytes, int | float) and cache_bytes >= 0):
        raise ValueError(f"cache_bytes must be a number of bytes, 0 or more, but is {cache_bytes!r}")

    undo = ExitStack()
    for name, value in {"tune": tune, "schedule": schedule, "cache_bytes": cache_bytes}.items():
        if value is not None:
            if name in settings.configured:
                undo.callback(settings.configured.update, {name: settings.configured[name]})
            else:
                undo.callback(settings.configured.pop, name, None)
            settings.configured[name] = value
    return undo
