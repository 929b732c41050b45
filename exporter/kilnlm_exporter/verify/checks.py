"""Checks a bundle's files, and holds its compiled module to a float reference made from the source GGUF."""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec
import numpy as np

from kilnlm_exporter.build.precision import stored_source
from kilnlm_exporter.convert.sources import find_source, resolve_model
from kilnlm_exporter.models.architectures import SourceModel, open_model
from kilnlm_exporter.tokenizer.vocabulary import tokenizer_from_gguf
from kilnlm_exporter.verify.expectation import Expectation
from kilnlm_runtime.bundle import Bundle
from kilnlm_runtime.engine import Row, sequence_rows
from kilnlm_runtime.errors import NumericalError, UsageError
from kilnlm_runtime.tokenizer import Tokenizer
from kilnlm_toolchain import llama_cpp_peer
from kilnlm_toolchain.agreement import Agreement, compare_logits
from kilnlm_toolchain.step import AddNorm, Embed, Project
from kilnlm_toolchain.stored import spec_of

PEER = "llama.cpp"
TEXT = (
    "A potter loads the kiln at dusk, and fires it slowly to 1,280 degrees. By morning the glaze has melted; "
    "she won't open the door until it's cool.\n\nHer notebook says: \"Batch 47 of 2031 - twelve bowls, three "
    'cracked."\n    for bowl in shelf:\n\tprint(bowl.weight * 0.85)\nThe café in Zürich wants thirty more, '
    "and so does a shop in 京都 🙂. What should she make next? "
)
_CHARACTERS_PER_TOKEN = 5  # enough of a long text to fill the positions
_GREEDY_TOKENS = 32
_FEW_ROWS = 5  # in one call: kernels differ for one row, a few, and many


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

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)


def verify(
    path: str | Path,
    source: str | Path | None = None,
    against: str | None = None,
    target: str | None = None,
    tokens: int = 128,
    threads: int | None = None,
    text: str = TEXT,
) -> Report:
    """A wrong result is a failed check in the report. A bundle that cannot run at all raises."""
    if against not in (None, PEER):
        raise UsageError(f"Cannot verify against {against!r}. The only choice is {PEER}.")
    if tokens < 2:
        raise UsageError(f"Cannot verify with {tokens} tokens. Use at least 2.")
    if not text.strip():
        raise UsageError("The text to verify with is empty. Give some, or leave out --text.")
    if against:
        llama_cpp_peer.check_installed()
    bundle = Bundle(path)
    bundle.check_hashes()
    report = Report(bundle.choose_target(target))
    report.checks.append(Check("files", True, f"{len(bundle.manifest.files)} hashes match the manifest"))
    gguf = resolve_model(source) if source else find_source(bundle)
    if gguf is None and against:
        raise UsageError(
            f"{PEER} needs the bundle's GGUF file, {bundle.manifest.source.name}. Give --source."
        )
    verifier = _Verifier(bundle, report, threads, text[: _CHARACTERS_PER_TOKEN * max(tokens, 128)], tokens)
    if gguf is None:
        verifier.run_alone()
        return report
    model = open_model(gguf)
    report.source = str(gguf)
    verifier.check_source(model)
    verifier.compare_with_reference(model)
    if against:
        verifier.compare_with_peer(model)
    return report


class _Verifier:
    def __init__(self, bundle: Bundle, report: Report, threads: int | None, text: str, length: int) -> None:
        self.manifest, self.report, self.text = bundle.manifest, report, text
        self.engine = bundle.engine(report.target, threads)
        self.tokenizer = Tokenizer.load(bundle.path, self.manifest.tokenizer)
        self.ids = self.tokenizer.encode(self.text, special=False)
        self.has_cache = "kv" in self.manifest.graphs
        self.length = min(length, self.engine.context if self.has_cache else self.engine.seq)
        self.step = spec_of(bundle, report.target).step

    def run_alone(self) -> None:
        self.report.notes.append(
            f"The module's results were NOT compared with a reference: {self.manifest.source.name} "
            "was not found. Give it with --source."
        )
        try:
            self._continue(self.ids[: min(self.length - 1, 16)], 1)
            self._check("module", True, "loads, and gives finite logits")
        except NumericalError:
            self._check("module", False, "its logits are not finite")

    def check_source(self, model: SourceModel) -> None:
        config, step = model.config, self.step
        if (config.vocab, config.width, len(config.layers)) != (step.vocab, step.width, len(step.attentions)):
            raise UsageError(
                f"{self.report.source} has other shapes than the bundle's model. "
                f"Give the file that it was exported from, {self.manifest.source.name}."
            )
        if model.file.sha256() != self.manifest.source.sha256:
            self.report.notes.append(
                f"The bundle was exported from another file: {self.manifest.source.name}, with another hash."
            )
        self._check_ids("token ids", tokenizer_from_gguf(model.file).encode(self.text, special=False))

    def compare_with_reference(self, model: SourceModel) -> None:
        steps = max(1, min(_GREEDY_TOKENS, self.length // 4))
        prompt = list(itertools.islice(itertools.cycle(self.ids), self.length - steps))
        try:
            greedy = self._continue(prompt, steps)
        except NumericalError:
            greedy = []
            self._check("greedy", False, "the module's logits are not finite")
        tokens = prompt + greedy[:-1]
        expected = self._expectation(model, tokens)
        if not np.isfinite(expected.exact.logits).all():
            self._check(
                "source", False, "the GGUF's own logits are not finite: it has a NaN or infinite weight"
            )
        elif greedy:
            try:
                self._check_results(expected, tokens, greedy)
            except NumericalError:
                self._check("logits", False, "the module's logits are not finite")
        if any(not check.passed and check.name != "token ids" for check in self.report.checks):
            self._find_departure(expected, tokens, len(prompt))

    def compare_with_peer(self, model: SourceModel) -> None:
        ids, theirs = llama_cpp_peer.results(model.file.paths[0], self.text, 2 * len(self.ids) + 8)
        self._check_ids(f"{PEER} token ids", ids)
        ids, theirs = ids[: self.length], theirs[: self.length]
        expected = self._expectation(model, ids)
        limits = expected.limits_beside_peer()
        try:
            if self.has_cache:
                ours = self.engine.logits(sequence_rows(ids))
                found = self.report.llama_cpp = compare_logits(theirs, ours)
                self._check(f"{PEER} logits", limits.allow(found), limits.describe(found))
                our_kl, their_kl = (compare_logits(expected.exact.logits, each).kl for each in (ours, theirs))
                self.report.kl_beside_llama_cpp = our_kl, their_kl
                self.report.notes.append(
                    f"KL from the reference over {len(ids)} positions: "
                    f"this bundle {our_kl:.3g}, {PEER} {their_kl:.3g}."
                )
            else:
                self._check(f"{PEER} tokens", *limits.judge_tokens(theirs, self.engine.redecode(ids)))
        except NumericalError:
            self._check(f"{PEER} logits", False, "the module's logits are not finite")

    def _expectation(self, model: SourceModel, tokens: list[int]) -> Expectation:
        kept_types = {tensor.type for tensor in self.step.tensors if tensor.rows > 1}
        stored = stored_source(model.source, kept_types, self.manifest.weights)
        return Expectation(model, stored, self.step.cache_type, tokens)

    def _check_results(self, expected: Expectation, tokens: list[int], greedy: list[int]) -> None:
        exact, limits = expected.exact.logits, expected.limits()
        prompt_length = len(tokens) + 1 - len(greedy)
        if self.has_cache:
            logits = self._in_mixed_calls(self.engine.logits, tokens, prompt_length)
            found = self.report.reference = compare_logits(exact, logits)
            self._check("logits", limits.allow(found), f"{len(tokens)} positions: {limits.describe(found)}")
        successors = exact[prompt_length - 1 :]
        differing = np.flatnonzero(successors.argmax(-1) != greedy)
        self.report.first_differing_token = int(differing[0]) if differing.size else None
        self._check("greedy", *limits.judge_tokens(successors, greedy))
        if "redecode" in self.manifest.graphs:
            seq = self.manifest.seq
            self._check("redecode", *limits.judge_tokens(exact[:seq], self.engine.redecode(tokens[:seq])))

    def _find_departure(self, expected: Expectation, tokens: list[int], prompt_length: int) -> None:
        if "residual" not in self.engine.plan.entry_points:
            self.report.notes.append(
                "To learn which layer departs, export with --graph kv and custom kernels."
            )
            return
        ends = [
            index + 1
            for index, op in enumerate(self.step.ops)
            if isinstance(op, Embed | AddNorm) or (isinstance(op, Project) and op.residual)
        ]
        self.report.first_departure = expected.first_departure(
            self._in_mixed_calls(self.engine.residual, tokens, prompt_length, end) for end in ends
        )

    def _continue(self, prompt: list[int], steps: int) -> list[int]:
        """The module's own greedy tokens."""
        if not self.has_cache:
            tokens = list(prompt)
            for _ in range(steps):
                tokens.append(int(self.engine.redecode(tokens)[-1]))
            return tokens[len(prompt) :]
        tokens = [self.engine.prefill(sequence_rows(prompt))]
        while len(tokens) < steps:
            row = Row(tokens[-1], 0, len(prompt) + len(tokens) - 1)
            tokens += self.engine.decode([row], steps - len(tokens))[:, 0].tolist()
        return tokens

    @staticmethod
    def _in_mixed_calls(
        call: Callable[..., np.ndarray], tokens: list[int], prompt: int, *rest: int
    ) -> np.ndarray:
        rows = sequence_rows(tokens)
        cuts = [0, prompt, *range(min(prompt + _FEW_ROWS, len(rows)), len(rows) + 1)]
        return np.concatenate([call(rows[a:b], *rest) for a, b in itertools.pairwise(cuts) if a < b])

    def _check_ids(self, name: str, expected: Sequence[int]) -> None:
        for index, (ours, theirs) in enumerate(itertools.zip_longest(self.ids, expected)):
            if ours != theirs:
                self._check(name, False, f"id {index} of the test text is {ours}, and should be {theirs}")
                return
        self._check(name, True, f"all {len(expected)} ids of the test text agree")

    def _check(self, name: str, passed: bool, detail: str) -> None:
        self.report.checks.append(Check(name, passed, detail))
