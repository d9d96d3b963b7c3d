"""Parses servers' addresses, and tells whether one is on this host or behind a proxy."""

import ipaddress
import os
import re
from collections.abc import Iterable

from stepwell._errors import InvalidArgument

# gRPC takes the first of each list that is set, and ignores the names in capitals.
_PROXY_VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy")
_NO_PROXY_VARIABLES = ("no_grpc_proxy", "no_proxy")


def is_address(address: str) -> bool:
    match = re.fullmatch(r"[^/,\s]+:(\d{1,5})", address)
    return match is not None and 0 < int(match[1]) < 65536


def split_addresses(text: str) -> list[str]:
    """Splits a comma-separated list of addresses, and drops duplicates."""
    addresses = [each.strip() for each in text.split(",")] if isinstance(text, str) else []
    if not addresses or not all(map(is_address, addresses)):
        raise InvalidArgument(
            f"the address must be HOST:PORT, or several with commas between, not {text!r}"
        )
    return list(dict.fromkeys(addresses))


def is_this_host(address: str) -> bool:
    """Whether traffic to `address` is sure to stay on this machine."""
    host = _host_of(address)
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return ip.is_loopback or ip.is_unspecified


def proxy_variable(address: str) -> str | None:
    """The environment variable that names gRPC's proxy for `address`, or None if there is none.

    It serves error messages only, and overlooks exceptions that are given as ranges of addresses.
    """
    exceptions = os.environ.get(_first_set(_NO_PROXY_VARIABLES) or "no_proxy", "").lower()
    domains = [domain.strip().lstrip(".") for domain in exceptions.split(",")]
    is_excepted = any(f".{_host_of(address)}".endswith(f".{each}") for each in domains if each)
    return None if is_excepted or is_this_host(address) else _first_set(_PROXY_VARIABLES)


def _first_set(variables: Iterable[str]) -> str | None:
    return next((name for name in variables if os.environ.get(name)), None)


def _host_of(address: str) -> str:
    return address.rpartition(":")[0].strip("[]").lower()
