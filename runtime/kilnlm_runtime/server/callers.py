"""Who is calling, and whether they may."""

import hashlib
import hmac
import ipaddress
import re
from dataclasses import dataclass

from starlette.datastructures import Headers

from kilnlm_runtime.server.refusals import Refusal

_CREDENTIALS = ("authorization", "x-api-key", "api-key")  # OpenAI's header, Anthropic's and Azure's


@dataclass(frozen=True)
class Access:
    api_key: str | None
    origins: list[str]
    loopback_name: str | None  # the --host, if only this machine can reach it

    def check_source(self, headers: Headers) -> None:
        """A browser lets any page send to this machine, and read too once the page's name resolves to it."""
        for origin in headers.getlist("origin"):
            if not {origin, "*"} & set(self.origins) and not self._is_own(origin, headers.get("host", "")):
                remedy = "To allow them, start the server with --cors and that origin."
                raise Refusal(403, "origin_not_allowed", f"Pages from {origin!r} may not call. {remedy}")
        for host in headers.getlist("host") if self.loopback_name and self.api_key is None else ():
            if (name := _name(host)) != self.loopback_name and not is_loopback(name):
                remedy = "Call it as localhost, or start it with --api-key."
                raise Refusal(403, "host_not_allowed", f"This server does not answer as {host!r}. {remedy}")

    def check_key(self, headers: Headers) -> None:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        keys = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        if self.api_key is not None and not any(
            hmac.compare_digest(key.encode("latin-1"), self.api_key.encode()) for key in keys
        ):
            remedy = "Send it as a Bearer token, or as x-api-key."
            raise Refusal(401, "invalid_api_key", f"The API key is missing or wrong. {remedy}")

    def _is_own(self, origin: str, host: str) -> bool:
        """The chat page's. With no key, the host must be a name that no stranger can point here."""
        name = _name(host)
        is_safe = (
            self.api_key is not None or name == self.loopback_name or is_loopback(name) or _address(name)
        )
        return origin in (f"http://{host}", f"https://{host}") and bool(is_safe)


def credential(headers: Headers) -> bytes:
    """A digest of the keys that a client sent, whether or not the server asks for one."""
    return hashlib.sha256(ascii([headers.getlist(name) for name in _CREDENTIALS]).encode()).digest()


def is_loopback(name: str) -> bool:
    if address := _address(name):
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback
    return name.rpartition(".")[2] == "localhost"


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _name(host: str) -> str:
    return re.sub(r":[0-9]*\Z", "", host.lower()).strip("[]").removesuffix(".")
