"""Holds an encoder's module to the float reference. As for a decoder, limits follow the model's rounding."""

import itertools
from collections.abc import Sequence
from contextlib import closing
from functools import partial

import numpy as np

from kilnlm_exporter.models.architectures import SourceModel
from kilnlm_exporter.tokenizer.vocabulary import tokenizer_from_gguf
from kilnlm_exporter.verify.reference import Reference
from kilnlm_exporter.verify.report import Report
from kilnlm_exporter.verify.rounding import round_inputs, rounding_of
from kilnlm_exporter.verify.source import as_stored, check_origin
from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.engine.encoder import Text
from kilnlm_runtime.model import Model
from kilnlm_toolchain.benchmark.llama_cpp_encoder import LlamaCppEncoder
from kilnlm_toolchain.bundles.stored import spec_of

_TEXTS = 12  # a reranker gives only one number for each


class EncoderVerifier:
    def __init__(self, bundle: Bundle, report: Report, threads: int | None, text: str, length: int) -> None:
        self._manifest, self._report, self._text = bundle.manifest, report, text
        self._model = Model(bundle, report.target, threads, bundle.manifest.model.max_context)
        assert self._model.encoder
        self._encoder, self._step = self._model.encoder, spec_of(bundle, report.target).step
        self._ids = self._model.tokenizer.encode(text, add_bos=False, special=False)
        length = min(length, self._model.context)
        lengths = np.geomspace(min(4, length), length, _TEXTS).round().astype(int).tolist()
        self._texts = [self._text_of(each, 5 * index) for index, each in enumerate(lengths)]
        self._results = self._encoder.encode(self._texts)

    def run_alone(self) -> None:
        finite = bool(np.isfinite(self._results).all())
        self._report.add("module", finite, f"loads, and its results are {'' if finite else 'not '}finite")

    def check_source(self, model: SourceModel) -> None:
        theirs, ours = ([op.widths for op in each.ops] for each in (model, self._step))
        same = (model.config.vocab, theirs) == (self._step.vocab, ours)
        check_origin(model, self._manifest, self._report, same)
        self._check_ids("token ids", tokenizer_from_gguf(model.file).encode(self._text, False, special=False))

    def compare_with_reference(self, model: SourceModel, long: int) -> None:
        rounding = rounding_of(self._manifest.kernels, self._manifest.targets[self._report.target])
        stored = as_stored(model, self._manifest, self._step)
        exact = Reference(model.config, model.source)
        rounded = Reference(model.config, stored, round_input=partial(round_inputs, rounding))
        self._exact = exact.encode(self._texts)
        noise = _size(rounded.encode(self._texts) - self._exact)
        batches = {"results": (self._texts, self._exact, noise)}
        if (long := min(long, self._model.context)) > len(self._texts[-1].tokens):
            wanted = exact.encode(texts := [self._text_of(long, 0)])
            batches["long text"] = texts, wanted, max(noise, _size(rounded.encode(texts) - wanted))
        for name, (texts, wanted, noise) in batches.items():
            # The fewer numbers there are, the more their errors vary.
            limit = rounding.slack * (1.5 + 4 / np.sqrt(wanted.size)) * noise + 1e-6 * _size(wanted)
            found, longest = _size(self._encoder.encode(texts) - wanted), len(texts[-1].tokens)
            detail = f"error {found:.2g} (limit {limit:.2g}) in values of about {_size(wanted):.2g}"
            self._report.add(name, bool(found <= limit), f"up to {longest} tokens: {detail}")

    def compare_with_peer(self, model: SourceModel) -> None:
        with closing(LlamaCppEncoder(model.file.paths[0], len(self._texts[-1].tokens))) as peer:
            self._check_ids("llama.cpp token ids", peer.tokenize(self._text))
            if self._manifest.model.task == "embed":  # its rerankers know no segments
                results = peer.encode([text.tokens for text in self._texts], self._step.width)
                ours, theirs = (_size(each - self._exact) for each in (self._results, results))
                note = f"Error from the reference: this bundle {ours:.2g}, llama.cpp {theirs:.2g}."
                self._report.notes.append(note)

    def check_repeatable(self) -> None:
        alone = np.concatenate([self._encoder.encode([text]) for text in self._texts])
        same = alone.tobytes() == self._results.tobytes()
        self._report.add(
            "repeatable", same, f"a text {'keeps every bit' if same else 'differs'} beside others"
        )

    def _check_ids(self, name: str, expected: Sequence[int]) -> None:
        same = self._ids == list(expected)
        self._report.add(
            name, same, f"the {len(self._ids)} ids of the test text {'agree' if same else 'differ'}"
        )

    def _text_of(self, length: int, start: int) -> Text:
        """A reranker's second half is of the second segment, if it has one."""
        opening, closing = self._model.tokenizer.frame
        count = max(length - len(opening + closing), 0)
        tokens = [
            *opening,
            *itertools.islice(itertools.cycle(self._ids or [0]), start, start + count),
            *closing,
        ]
        is_pair = self._manifest.model.task == "rerank" and self._encoder.plan.segments > 1
        return Text(tokens, len(tokens) // 2 * is_pair)


def _size(values: np.ndarray) -> float:
    """The root of the mean square."""
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64))))
