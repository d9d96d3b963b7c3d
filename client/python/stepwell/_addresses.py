"""What a server's address says about the way to it."""

import ipaddress
import os
import re
import urllib.request

from stepwell._errors import InvalidArgument

_PROXY_VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy")  # In gRPC's order.


def is_address(address: str) -> bool:
    match = re.fullmatch(r"[^/,\s]+:(\d{1,5})", address)
    return match is not None and 0 < int(match[1]) < 65536


def split_addresses(text: str) -> list[str]:
    """Each address of a list with commas, once."""
    addresses = [each.strip() for each in text.split(",")] if isinstance(text, str) else []
    if not addresses or not all(map(is_address, addresses)):
        raise InvalidArgument(
            f"the address must be HOST:PORT, or several with commas between, not {text!r}"
        )
    return list(dict.fromkeys(addresses))


def is_this_host(address: str) -> bool:
    """Whether what is sent there is sure to stay on this machine."""
    host = address.rpartition(":")[0].strip("[]")
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return ip.is_loopback or ip.is_unspecified


def proxy_variable(address: str) -> str | None:
    """The name of the variable that has the proxy which gRPC uses for `address`, if it uses one."""
    variable = next((name for name in _PROXY_VARIABLES if os.environ.get(name)), None)
    if variable is None or is_this_host(address) or urllib.request.proxy_bypass(address):
        return None
    return variable
