"""What `verify` found."""

import msgspec

from kilnlm_exporter.verify.expectation import Comparison
from kilnlm_toolchain.benchmark.agreement import Agreement


class Check(msgspec.Struct, frozen=True):
    name: str
    passed: bool
    detail: str


class Report(msgspec.Struct):
    """A figure is None if its comparison did not run."""

    target: str
    source: str | None = None
    checks: list[Check] = []
    notes: list[str] = []
    reference: Agreement | None = None
    first_differing_token: int | None = None  # its index among the greedy tokens; also None if none differs
    first_departure: str | None = None  # looked for only after a failure
    llama_cpp: Agreement | None = None
    # The KL of the module and of llama.cpp from the reference, on the same tokens.
    kl_beside_llama_cpp: tuple[float, float] | None = None
    perplexity: tuple[float, float] | None = None  # of the text, by the module and by the reference
    errors: dict[str, Comparison] = {}  # of the logits from each kind of call

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    def add(self, name: str, passed: bool, detail: str) -> None:
        self.checks.append(Check(name, passed, detail))
