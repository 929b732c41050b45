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
            if not {origin, "*"} & set(self.origins):
                remedy = "To allow them, start the server with --cors and that origin."
                raise Refusal(403, "origin_not_allowed", f"Pages from {origin!r} may not call. {remedy}")
        for host in headers.getlist("host") if self.loopback_name and self.api_key is None else ():
            name = re.sub(r":[0-9]*\Z", "", host.lower()).strip("[]").removesuffix(".")
            if name != self.loopback_name and not is_loopback(name):
                remedy = "Call it as localhost, or start it with --api-key."
                raise Refusal(403, "host_not_allowed", f"This server does not answer as {host!r}. {remedy}")

    def check_key(self, headers: Headers) -> None:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if self.api_key is not None and not (
            scheme.lower() == "bearer" and hmac.compare_digest(key.encode("latin-1"), self.api_key.encode())
        ):
            raise Refusal(
                401, "invalid_api_key", "The API key is missing or wrong. Send it as a Bearer token."
            )


def credential(headers: Headers) -> bytes:
    """A digest of the keys that a client sent, whether or not the server asks for one."""
    return hashlib.sha256(ascii([headers.getlist(name) for name in _CREDENTIALS]).encode()).digest()


def is_loopback(name: str) -> bool:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return name.rpartition(".")[2] == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
