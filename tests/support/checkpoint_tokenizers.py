"""Small tokenizers as checkpoints hold them, and their way through a GGUF file into a bundle's files."""

import functools
import json
from types import SimpleNamespace

import tokenizers
from tokenizers import Regex, decoders, normalizers, pre_tokenizers

from kilnlm_exporter.convert.tokenizer_files import tokenizer_metadata
from kilnlm_exporter.gguf.writer import write_gguf
from kilnlm_runtime.tokenizer.tokenizer import Tokenizer
from tests.support.vocabularies import load

VOCAB = 400  # leaves room for added tokens
CORPUS = "hi there, the zebra is here. Hello  world!\n\nthe 123 café's are there" * 3
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORD = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
)
_SIGNS = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
# As the models' makers write them.
PATTERNS = {
    "llama-bpe": _CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES,
    "qwen2": _CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES,
    "qwen35": _CONTRACTIONS
    + r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|"
    + _SPACES,
    "tekken": "|".join([*_WORD, r"\p{N}", _SIGNS, _SPACES]),
    "gpt-4o": "|".join([*(f"{word}{_CONTRACTIONS}?" for word in _WORD), r"\p{N}{1,3}", _SIGNS, _SPACES]),
}


def definition(kind):
    """A tokenizer.json, in which `<unk>`, `<s>` and `</s>` are 0, 1 and 2."""
    return json.loads(_trained(kind))


@functools.cache
def _trained(kind):
    specials, alphabet = ["<unk>", "<s>", "</s>"], []
    if kind in ("prepend", "metaspace", "gemma"):
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>", byte_fallback=True))
        specials += [f"<0x{byte:02X}>" for byte in range(256)]
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * (kind != "gemma"))
        if kind == "metaspace":
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        elif kind == "prepend":
            tokenizer.normalizer = normalizers.Sequence(
                [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
            )
        else:
            tokenizer.normalizer = normalizers.Replace(" ", "▁")
            tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    else:
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=kind in ("llama-bpe", "tekken")))
        cut = (
            pre_tokenizers.Split(Regex(PATTERNS[kind]), "isolated")
            if kind in PATTERNS
            else pre_tokenizers.Digits(True)
        )
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind not in PATTERNS)
        tokenizer.pre_tokenizer, tokenizer.decoder = (
            pre_tokenizers.Sequence([cut, to_bytes]),
            decoders.ByteLevel(),
        )
        tokenizer.normalizer = normalizers.NFC() if kind.startswith("qwen") else None
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    options = {"special_tokens": specials, "initial_alphabet": alphabet, "show_progress": False}
    tokenizer.train_from_iterator(
        CORPUS.split(","), tokenizers.trainers.BpeTrainer(vocab_size=320, **options)
    )
    trained = json.loads(tokenizer.to_str())
    del trained["added_tokens"][3:]  # byte tokens belong to the model alone
    return json.dumps(trained)


def surrounding(before=(), after=()):
    """A post-processor, from (text, id) pairs."""
    single = " ".join([*(text for text, _ in before), "$A", *(text for text, _ in after)])
    processor = tokenizers.processors.TemplateProcessing(single, special_tokens=[*{*before, *after}])
    return json.loads(processor.__getstate__())


def write_files(folder, **files):
    """Each keyword is a JSON file's stem. None leaves the file out."""
    for stem, content in ({"config": {"model_type": "llama"}} | files).items():
        if content is not None:
            (folder / f"{stem}.json").write_text(json.dumps(content))
    return folder


def converted(folder, vocab=VOCAB):
    problems = []
    metadata = tokenizer_metadata(folder, vocab, problems)
    assert not problems
    write_gguf(folder / "v.gguf", {"general.architecture": "llama"} | metadata, SimpleNamespace(tensors={}))
    return folder / "v.gguf"


def bundled(folder, vocab=VOCAB):
    """The tokenizer that a bundle of the checkpoint would load."""
    tokenizer, bundle = load(converted(folder, vocab)), folder / "bundle"
    bundle.mkdir(exist_ok=True)
    for name, text in tokenizer.files().items():
        (bundle / name).write_bytes(text.encode())
    return Tokenizer.load(bundle, json.loads(json.dumps(tokenizer.settings())))
