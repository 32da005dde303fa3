"""Temporary patches of another library's modules, classes and objects."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def replace_attributes(owner: object, **replacements: object) -> Iterator[None]:
    """Set attributes of `owner` within this context. An attribute that was inherited is inherited again afterwards."""
    with contextlib.ExitStack() as cleanup:
        for name, value in replacements.items():
            if name in vars(owner):
                cleanup.callback(setattr, owner, name, vars(owner)[name])
            else:
                cleanup.callback(delattr, owner, name)
            setattr(owner, name, value)
        yield
