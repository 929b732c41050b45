"""Checks a bundle's files, and holds its compiled module to a float reference made from the source GGUF."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from kilnlm_exporter.convert.adapters import find_adapters, with_adapters
from kilnlm_exporter.convert.sources import find_source, resolve_model
from kilnlm_exporter.models.architectures import SourceModel, open_model
from kilnlm_exporter.tokenizer.vocabulary import tokenizer_from_gguf
from kilnlm_exporter.verify import repeatable, runs, sampling
from kilnlm_exporter.verify.encoder import EncoderVerifier
from kilnlm_exporter.verify.expectation import Expectation
from kilnlm_exporter.verify.report import Report
from kilnlm_exporter.verify.rounding import rounding_of
from kilnlm_exporter.verify.source import as_stored, check_origin
from kilnlm_exporter.verify.tower import check_tower
from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.engine.engine import Engine, sequence_rows
from kilnlm_runtime.engine.loading import choose_target, up_to_date
from kilnlm_runtime.errors import DeviceMemoryError, NumericalError, UsageError
from kilnlm_runtime.model import Model
from kilnlm_toolchain.benchmark import llama_cpp_peer
from kilnlm_toolchain.benchmark.agreement import compare_logits, perplexity, shortfalls
from kilnlm_toolchain.bundles.stored import spec_of
from kilnlm_toolchain.ir.step import Attend, Index

PEER = "llama.cpp"
TEXT = (
    "A potter loads the kiln at dusk, and fires it slowly to 1,280 degrees. By morning the glaze has melted; "
    "she won't open the door until it's cool.\n\nHer notebook says: \"Batch 47 of 2031 - twelve bowls, three "
    'cracked."\n    for bowl in shelf:\n\tprint(bowl.weight * 0.85)\nThe café in Zürich wants thirty more, '
    "and so does a shop in 京都 🙂. What should she make next? "
)
_CHARACTERS_PER_TOKEN = 5  # enough of a long text to fill the positions
_GREEDY_TOKENS = 32
_REDECODED_TOKENS = 8  # in their place with no cache, where each takes a whole pass
LONG_CONTEXT = 1100  # past two of any backend's chunks, and past Gemma 3's window
_LAST_POSITIONS = 32  # of a long context, that are compared


def verify(
    path: str | Path,
    source: str | Path | None = None,
    against: str | None = None,
    target: str | None = None,
    tokens: int = 128,
    threads: int | None = None,
    text: str = TEXT,
    long: int | None = None,
    lora: Sequence[str | Path] = (),
    draft: str | Path | None = None,
    mmproj: Path | None = None,
) -> Report:
    """A wrong result is a failed check in the report. A bundle that cannot run at all raises."""
    if against not in (None, PEER):
        raise UsageError(f"Cannot verify against {against!r}. The only choice is {PEER}.")
    if tokens < 2:
        raise UsageError(f"Cannot verify with {tokens} tokens. Use at least 2.")
    if long is not None and long < 0:
        raise UsageError(f"--long cannot be {long}. Give a length, or 0 for no long context.")
    if not text.strip():
        raise UsageError("The text to verify with is empty. Give some, or leave out --text.")
    if against:
        llama_cpp_peer.check_installed()
    bundle = Bundle(path)
    bundle.check_hashes()
    report = Report(choose_target(bundle, target))
    report.add("files", True, f"{len(bundle.manifest.files)} hashes match the manifest")
    if against and bundle.manifest.source.adapters:
        raise UsageError(f"{PEER} would run the GGUF without this bundle's adapters. Leave out --against.")
    if draft and not bundle.manifest.draft:
        raise UsageError(f"{bundle.path} was exported with no separate head. Leave out --draft.")
    gguf, adapters = resolve_model(source) if source else find_source(bundle), find_adapters(bundle, lora)
    if gguf is None and against:
        raise UsageError(
            f"{PEER} needs the bundle's GGUF file, {bundle.manifest.source.name}. Give --source."
        )
    bundle = up_to_date(bundle, report.target)
    kind = _Verifier if bundle.manifest.model.task == "generate" else EncoderVerifier
    verifier = kind(bundle, report, threads, text[: _CHARACTERS_PER_TOKEN * max(tokens, 128)], tokens)
    head, apart = None, bundle.manifest.draft
    if gguf and apart:
        head = resolve_model(draft) if draft else find_source(bundle, apart, gguf.parent)
    if gguf is None or adapters is None or (apart and not head):
        missing, option = bundle.manifest.source.name, "--source"
        if gguf and adapters is None:
            missing, option = " or ".join(each.name for each in bundle.manifest.source.adapters), "--lora"
        elif gguf and apart:
            missing, option = apart.name, "--draft"
        verifier.run_alone()
        report.add(
            "reference", False, f"nothing was compared: {missing} was not found. Give it with {option}."
        )
        return report
    summary, exact = bundle.manifest.model, bundle.manifest.weights == "bf16"
    context = None if summary.short_context else summary.max_context
    model = open_model(gguf, context, draft=head, head=bool(spec_of(bundle, report.target).step.draft))
    model = with_adapters(model, adapters, context, exact)
    report.source = str(gguf)
    verifier.check_source(model)
    verifier.compare_with_reference(model, _usual_long(model) if long is None else long)
    if against:
        verifier.compare_with_peer(model)
    verifier.check_repeatable()
    check_tower(bundle, report, threads, gguf, mmproj)
    return report


def _usual_long(model: SourceModel) -> int:
    """Well past the positions in which sparse attention still sees everything."""
    return max([LONG_CONTEXT, *(op.dense_positions * 9 // 8 for op in model.ops if isinstance(op, Index))])


class _Verifier:
    expected: Expectation

    def __init__(self, bundle: Bundle, report: Report, threads: int | None, text: str, length: int) -> None:
        self.manifest, self.report, self.text = bundle.manifest, report, text
        self.model = Model(bundle, report.target, threads)
        self.engine, self.tokenizer = self.model.engine, self.model.tokenizer
        self.ids = self.tokenizer.encode(self.text, special=False)
        self.has_cache = "kv" in self.manifest.graphs
        self.room = self.engine.context if self.has_cache else self.engine.seq
        self.room = min(self.room, self.engine.short_context)  # one reference serves every prefix
        self.length = min(length, self.room)
        self.step = spec_of(bundle, report.target).step

    def run_alone(self) -> None:
        with self._running("module"):
            runs.greedy(self.engine, self.ids[: min(self.length - 1, 16)], 1)
            self.report.add("module", True, "loads, and gives finite logits")

    def check_source(self, model: SourceModel) -> None:
        config, step = model.config, self.step
        attending = sum(isinstance(op, Attend) and op.q is not None for op in step.ops)
        same = (config.vocab, config.width, len(config.layers)) == (step.vocab, step.width, attending)
        check_origin(model, self.manifest, self.report, same and config.variant.drafts == bool(step.draft))
        self._check_ids("token ids", tokenizer_from_gguf(model.file).encode(self.text, special=False))

    def compare_with_reference(self, model: SourceModel, long: int) -> None:
        """On one sequence: the text, the module's continuation of it, and then the text over and over."""
        steps = max(1, min(_GREEDY_TOKENS if self.has_cache else _REDECODED_TOKENS, self.length // 4))
        prompt, greedy = self._text_of(self.length - steps), []
        with self._running("greedy"):
            greedy = runs.greedy(self.engine, prompt, steps)
        short = prompt + greedy[:-1]
        tokens = short + self._text_of(min(long, self.room) - len(short) if long > self.length else 0)
        end = range(max(len(short), len(tokens) - _LAST_POSITIONS), len(tokens))
        drafts = "draft_logits" in self.engine.plan.entry_points
        self._expect(
            model,
            tokens,
            [*range(len(short)), *end],
            runs.draft_places(self.step, len(tokens)) if drafts else (),
        )
        if not self.expected.finite:
            self.report.add(
                "source", False, "the GGUF's own logits are not finite: it has a NaN or infinite weight"
            )
        elif greedy:
            if self.has_cache:
                self._check_logits(short, len(prompt))
            positions = range(len(prompt) - 1, len(short))
            self.report.first_differing_token = self._check_tokens("greedy", positions, greedy)
            self._check_redecode()
            if self.has_cache:
                self._check_generate(prompt, greedy)
                self._check_batch(short)
                self._check_sampling(short)
                self._check_long_context(end)
                self._check_drafts()
        if {check.name for check in self.report.checks if not check.passed} - {
            "token ids",
            "sampling",
            "drafts",
        }:
            self._find_departure(len(short), len(prompt))

    def compare_with_peer(self, model: SourceModel) -> None:
        # llama-results aborts unless the vocabulary or the text has a multiple of 4 tokens.
        for filler in [" a", " a", " a", "."] * 3:
            if len(self.ids) % 4:
                self.text += filler
                self.ids = self.tokenizer.encode(self.text, special=False)
        ids, theirs = llama_cpp_peer.results(model.file.paths[0], self.text, 2 * len(self.ids) + 8)
        self._check_ids(f"{PEER} token ids", ids)
        ids, theirs = ids[: self.length], theirs[: self.length]
        self._expect(model, ids, positions := range(len(ids)))
        self.expected.allow_for_peer()
        with self._running(f"{PEER} logits"):
            if not self.has_cache:
                self._check_tokens(f"{PEER} tokens", positions, self.engine.redecode(ids).tolist(), theirs)
                return
            ours = self.engine.logits(sequence_rows(ids))
            self.report.llama_cpp = compare_logits(theirs, ours)
            found = self.report.errors[PEER] = self.expected.compare(positions, ours, theirs)
            self.report.add(f"{PEER} logits", found.share <= 1, f"{len(ids)} positions: {found}")
            our_kl, their_kl = (compare_logits(self.expected.logits(positions), x).kl for x in (ours, theirs))
            self.report.kl_beside_llama_cpp = our_kl, their_kl
            self.report.notes.append(
                f"KL from the reference over {len(ids)} positions: "
                f"this bundle {our_kl:.3g}, {PEER} {their_kl:.3g}."
            )

    def check_repeatable(self) -> None:
        """Last, as from here on the slots are the scheduler's."""
        if self.manifest.format_version < 3:
            self.report.notes.append("Its answers can depend on the batch. `kilnlm recompile` mends that.")
        elif "choose" in self.engine.plan.entry_points and self.length >= 4 and self.report.passed:
            with self._running("repeatable"):
                ways = " and ".join(repeatable.departures(self.model, self._text_of(self.length)))
                detail = f"a seeded answer differs {ways}" if ways else "a seeded answer keeps every bit"
                self.report.add("repeatable", not ways, detail)

    def _expect(
        self, model: SourceModel, tokens: list[int], positions: Sequence[int], drafts: Sequence[range] = ()
    ) -> None:
        stored = as_stored(model, self.manifest, self.step)
        rounding = rounding_of(self.manifest.kernels, self.manifest.targets[self.report.target])
        self.expected = Expectation(model, stored, self.step.cache_type, rounding, tokens, positions, drafts)

    def _check_logits(self, tokens: list[int], prompt: int) -> None:
        with self._running("logits"):
            parts = list(runs.in_mixed_calls(self.engine.logits, tokens, prompt))
            errors = {kind: self.expected.compare(positions, logits) for kind, positions, logits in parts}
            self.report.errors |= errors
            logits, exact = (
                np.concatenate([part[2] for part in parts]),
                self.expected.logits(range(len(tokens))),
            )
            found = self.report.reference = compare_logits(exact, logits)
            kind, worst = max(errors.items(), key=lambda pair: pair[1].share)
            detail = f"{len(tokens)} positions: KL {found.kl:.2g}, top-1 {found.top1:.1%}; in {kind}, {worst}"
            self.report.add("logits", worst.share <= 1, detail)
            if text := tokens[1 : min(prompt, len(self.ids))]:
                ours, theirs = (perplexity(each[: len(text)], text) for each in (logits, exact))
                self.report.perplexity = ours, theirs
                self.report.notes.append(
                    f"Perplexity of {len(text)} tokens: {ours:.5g}, and {theirs:.5g} by the reference."
                )

    def _check_redecode(self) -> None:
        positions = [position for position in self.expected.positions if position < self.engine.seq]
        for name, run in (("redecode", Engine.redecode), ("redecode_cached", runs.redecode_cached)):
            if name in self.engine.plan.entry_points:
                with self._running(name):
                    successors = run(self.engine, self.expected.tokens[: positions[-1] + 1])
                    if successors.min() < 0:
                        raise NumericalError
                    given = [position for position in positions if position < len(successors)]
                    self._check_tokens(name, given, successors[given].tolist())

    def _check_generate(self, prompt: list[int], greedy: list[int]) -> None:
        with self._running("generate"):
            answer, ends = runs.generate(self.engine, prompt, len(greedy)), self.tokenizer.end_tokens
            if min(answer) < 0:
                raise NumericalError
            length = next((n + 1 for n, token in enumerate(answer) if token in ends), len(greedy))
            if len(answer) != length:
                self.report.add("generate", False, f"it gave {len(answer)} tokens, and should give {length}")
                return
            # After a near-tie that goes the other way, the text is another than the reference saw.
            same = next((n + 1 for n, token in enumerate(answer) if token != greedy[n]), length)
            self._check_tokens("generate", range(len(prompt) - 1, len(prompt) - 1 + same), answer[:same])

    def _check_batch(self, tokens: list[int]) -> None:
        if len(tokens) >= 4:
            with self._running("batch"):
                positions, logits, last_positions, successors = runs.in_a_batch(self.engine, tokens)
                self._check_errors("batch", positions, logits, f"{self.engine.slots.count} sequences at once")
                self._check_tokens("batch tokens", last_positions, successors.tolist())

    def _check_sampling(self, tokens: list[int]) -> None:
        if "sample" in self.engine.plan.entry_points:
            with self._running("sampling"):
                misses = np.array(list(sampling.misses(self.engine, tokens)))
                right = np.count_nonzero(misses <= sampling.LIMIT)
                detail = f"{right} of {len(misses)} tokens are those that their draws should choose"
                self.report.add("sampling", bool(right == len(misses)), detail)

    def _check_long_context(self, end: range) -> None:
        if end:
            with self._running("long context"):
                logits = runs.at_the_end(self.engine, self.expected.tokens, len(end))
                self._check_errors("long context", end, logits, f"positions {end[0]} to {end[-1]}")

    def _check_drafts(self) -> None:
        if places := self.expected.drafts:
            with self._running("drafts"):
                found = self.expected.compare_drafts(runs.drafts(self.engine, self.expected.tokens, places))
                self.report.errors["drafts"] = found
                self.report.add("drafts", found.share <= 1, f"the head, in {len(places)} drafts: {found}")

    def _find_departure(self, short: int, prompt: int) -> None:
        if "residual" not in self.engine.plan.entry_points:
            self.report.notes.append(
                "To learn which layer departs, export with --graph kv and custom kernels."
            )
            return
        ends = [index + 1 for index in self.step.stream]
        self.report.first_departure = self.expected.first_departure(
            runs.residuals(self.engine, self.expected.tokens, prompt, short, end)[self.expected.positions]
            for end in ends
        )

    def _check_errors(self, name: str, positions: Sequence[int], logits: np.ndarray, subject: str) -> None:
        found = self.report.errors[name] = self.expected.compare(positions, logits)
        self.report.add(name, found.share <= 1, f"{subject}: {found}")

    def _check_tokens(
        self, name: str, positions: Sequence[int], tokens: list[int], logits: np.ndarray | None = None
    ) -> int | None:
        """Each must be the best after its position, or nearly. Returns the index of the first that is not."""
        logits = self.expected.logits(positions) if logits is None else logits
        differing = np.flatnonzero(logits.argmax(-1) != tokens).tolist()
        if not differing:
            self.report.add(name, True, f"all {len(tokens)} tokens agree")
            return None
        first = differing[0]
        before = self._shown(self.expected.tokens[: positions[first] + 1][-4:])
        passed, gaps = self.expected.near_ties(shortfalls(logits, tokens))
        detail = (
            f"{len(tokens) - len(differing)} of {len(tokens)} tokens agree; after {before} came "
            f"{self._shown([tokens[first]])}, not {self._shown([int(logits[first].argmax())])}; {gaps}"
        )
        self.report.add(name, passed, detail)
        return first

    def _check_ids(self, name: str, expected: Sequence[int]) -> None:
        for index, (ours, theirs) in enumerate(itertools.zip_longest(self.ids, expected)):
            if ours != theirs:
                shown = [
                    f"{each} ({self._shown([each])})" if each is not None else "missing"
                    for each in (ours, theirs)
                ]
                self.report.add(
                    name, False, f"id {index} of the test text is {shown[0]}, and should be {shown[1]}"
                )
                return
        self.report.add(name, True, f"all {len(expected)} ids of the test text agree")

    def _text_of(self, length: int) -> list[int]:
        return list(itertools.islice(itertools.cycle(self.ids), length))

    def _shown(self, tokens: list[int]) -> str:
        return repr(self.tokenizer.decode(tokens, special=True))

    @contextmanager
    def _running(self, name: str) -> Iterator[None]:
        try:
            yield
        except NumericalError:
            self.report.add(name, False, "the module's logits are not finite")
        except DeviceMemoryError:
            if name not in ("redecode_cached", "generate", "batch", "sampling", "long context"):
                raise
            self.report.notes.append(f"The check `{name}` did NOT run: the device has too little memory.")
