"""Tells the options of `stepwell.connect` from those of `Client.open`."""

from typing import Any

import stepwell

_CONNECT_OPTIONS = (
    "timeout",
    "connect_timeout",
    "transport",
    "token",
    "token_file",
    "ca",
    "cert",
    "key",
)


def connect(address: str | None, options: dict[str, Any]) -> stepwell.Client:
    """Removes from `options` those that it uses."""
    return stepwell.connect(
        address, **{key: options.pop(key) for key in _CONNECT_OPTIONS if key in options}
    )
