"""Checks plain arguments, with errors that name the argument, as protobuf's errors do not."""

import enum
import operator
from collections.abc import Iterator, Mapping
from typing import Any

from stepwell._errors import InvalidArgument


class Keep(enum.Enum):
    """Leaves an option as the model has it. It is the default where None removes the option."""

    KEEP = "the model's"

    def __repr__(self) -> str:
        return f"<{self.value}>"


KEEP = Keep.KEEP


def text(what: str, value: Any) -> str:
    if not isinstance(value, str):
        raise InvalidArgument(f"{what} must be a string, not a {type(value).__name__}")
    return value


def optional_text(what: str, value: Any) -> str:
    return "" if value is None else text(what, value)


def number(what: str, value: Any) -> float:
    """Converts anything that holds one number, such as a loss that is still a tensor."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        raise InvalidArgument(f"{what} must be a number, not {value!r}") from None


def whole_number(what: str, value: Any, within: range) -> int:
    try:
        if (whole := operator.index(value)) in within:
            return whole
    except TypeError:
        pass
    raise InvalidArgument(f"{what} must be a whole number from {within.start} up, not {value!r}")


def seconds(what: str, value: Any) -> float:
    if not (duration := number(what, value)) > 0:
        raise InvalidArgument(f"{what} must be a positive number of seconds, not {value!r}")
    return duration


def named_items(what: str, values: Any) -> Iterator[tuple[str, Any]]:
    """Yields the items of a dict whose keys must be strings. None counts as an empty dict."""
    if values is None:
        return
    if not isinstance(values, Mapping):
        raise InvalidArgument(f"{what} must be a dict by name, not a {type(values).__name__}")
    for name, value in values.items():
        if not isinstance(name, str):
            raise InvalidArgument(f"{what} must be named by strings, not by {name!r}")
        yield name, value
