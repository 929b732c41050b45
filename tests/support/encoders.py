"""Tiny encoders that transformers makes and runs, with what sentence-transformers puts around them."""

import functools
import json
import string
from typing import NamedTuple

import numpy as np
import tokenizers
import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import VOCAB, edit_json, save_model

CONTEXT = 420  # past two blocks of keys
QUERY = "Where is the kiln?"
_WORDS = "The kiln at Zürich fires 12 bowls, and 京都 wants 30 more. "
# About a token for each character: within a block of queries, around its end, and of several blocks of keys.
TEXTS = [
    "a",
    *((_WORDS * 8)[start : start + size] for start, size in enumerate((9, 31, 38, 39, 40, 75, 230))),
]
_LETTERS = [*string.ascii_lowercase, *string.digits, *"?,.<>/[]京"]
_SIZES = {"vocab_size": VOCAB, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 2, "max_position_embeddings": CONTEXT}
_GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}


class Case(NamedTuple):
    model_class: str
    config: dict
    tokenizer: str
    pooling: str | None = None  # None for a reranker
    dense: tuple = ()  # each layer's width, and whether it has a bias and tanh


CASES = {
    "bert": Case(
        "BertModel", {"hidden_size": 40, "intermediate_size": 70}, "WordPiece", "mean", ((24, True),)
    ),
    "xlm-roberta": Case("XLMRobertaModel", {"type_vocab_size": 1}, "Unigram", "cls"),
    "nomic-bert": Case("NomicBertModel", {}, "WordPiece", "mean"),
    "gemma-embedding": Case(
        "Gemma3TextModel",
        _GROUPED
        | {"use_bidirectional_attention": True, "sliding_window": 14, "query_pre_attn_scalar": 16}
        | {"num_hidden_layers": 6},
        "BPE",
        "mean",
        ((96, False), (64, False)),
    ),
    "bert-reranker": Case("BertForSequenceClassification", {"num_labels": 1}, "WordPiece"),
    "xlm-reranker": Case(
        "XLMRobertaForSequenceClassification", {"num_labels": 1, "type_vocab_size": 1}, "Unigram"
    ),
    "Qwen3-Reranker": Case("Qwen3ForCausalLM", _GROUPED | {"max_position_embeddings": 800}, "BPE"),
}


def save_encoder(parent, name):
    import transformers

    case, folder = CASES[name], parent / name
    kind = getattr(transformers, case.model_class)
    torch.manual_seed(0)
    save_model(folder, kind(kind.config_class(**_SIZES | case.config)))
    tokenizer = {"WordPiece": _wordpiece, "Unigram": _unigram, "BPE": _byte_level}[case.tokenizer](
        folder, case
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    if case.pooling:
        _save_modules(folder, case, (_SIZES | case.config)["hidden_size"])
    return folder


def _wordpiece(folder, case):
    controls = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
    pieces = [*controls, *_LETTERS, *(f"##{each}" for each in _LETTERS), "the", "kiln", "##re"]
    ids = {piece: token for token, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(ids, unk_token="[UNK]"))
    tokenizer.normalizer = tokenizers.normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.add_special_tokens(controls)
    edit_json(folder / "tokenizer_config.json", {"tokenizer_class": "BertTokenizer"})
    return tokenizer


def _unigram(folder, case):
    controls = ["<s>", "<pad>", "</s>", "<unk>"]
    pieces = [*_LETTERS, *string.ascii_uppercase, "▁", "▁the", "▁kiln", "re", "ire"]
    scored = [(each, 0.0) for each in controls] + [(each, -1 - at / 64) for at, each in enumerate(pieces)]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram(scored, unk_id=3))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.post_processor = tokenizers.processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    tokenizer.add_special_tokens(controls)
    edit_json(folder / "tokenizer_config.json", {"tokenizer_class": "XLMRobertaTokenizer"})
    return tokenizer


def _byte_level(folder, case):
    definition = json.loads((folder / "tokenizer.json").read_text("utf-8"))
    pieces, merges = definition["model"]["vocab"], definition["model"]["merges"]
    for word, pair in {"no": ["n", "o"], "ye": ["y", "e"], "yes": ["ye", "s"]}.items():
        merges.remove(list(unused := next(each for each in pieces if each[0] == "a" and len(each) == 2)))
        pieces[word] = pieces.pop(unused)
        merges.append(pair)
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(definition))
    tokenizer.add_special_tokens(ends := ["<|im_start|>", "<|im_end|>"])
    if case.pooling:
        edit_json(folder / "tokenizer_config.json", {"eos_token": ends[1]})
        marks = [(each, tokenizer.token_to_id(each)) for each in ends]
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(" $A ".join(ends), None, marks)
    return tokenizer


def _save_modules(folder, case, width):
    modules = {"": ("Transformer", None), "1_Pooling": ("Pooling", {"pooling_mode": case.pooling})}
    for number, (out, full) in enumerate(case.dense, 2):
        activation = f"torch.nn.modules.{'activation.Tanh' if full else 'linear.Identity'}"
        sizes = {"in_features": width, "out_features": out, "bias": full, "activation_function": activation}
        modules[path := f"{number}_Dense"] = "Dense", sizes
        weights = {"linear.weight": (out, width)} | ({"linear.bias": (out,)} if full else {})
        (folder / path).mkdir()
        values = {name: (torch.randn(shape) * 0.2).bfloat16().float() for name, shape in weights.items()}
        save_file(values, folder / path / "model.safetensors")
        width = out
    (folder / "1_Pooling").mkdir()
    for path, (_, settings) in list(modules.items())[1:]:
        (folder / path / "config.json").write_text(json.dumps(settings))
    listed = [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for at, (path, (kind, _)) in enumerate(modules.items())
    ]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "config_sentence_transformers.json").write_text(json.dumps({"prompts": {"query": "find: "}}))


@functools.cache
def _loaded(folder):
    import transformers

    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    model = getattr(transformers, name).from_pretrained(folder, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def their_tokenizer(folder):
    return _loaded(folder)[1]


@torch.no_grad()
def their_vectors(folder, texts, pooling="mean", **cutting):
    model, tokenizer = _loaded(folder)
    states = [model(**tokenizer(text, return_tensors="pt", **cutting)).last_hidden_state[0] for text in texts]
    vectors = torch.stack([each.mean(0) if pooling == "mean" else each[0] for each in states])
    for path in sorted(folder.glob("*_Dense")):
        weights = load_file(path / "model.safetensors")
        vectors = torch.nn.functional.linear(vectors, weights["linear.weight"], weights.get("linear.bias"))
        vectors = vectors.tanh() if "Tanh" in (path / "config.json").read_text() else vectors
    return torch.nn.functional.normalize(vectors).numpy()


@torch.no_grad()
def their_scores(folder, query, documents, **cutting):
    model, tokenizer = _loaded(folder)
    if not model.can_generate():
        pairs = (tokenizer([query], [each], return_tensors="pt", **cutting) for each in documents)
        return np.array([model(**pair).logits.item() for pair in pairs])
    system = (
        "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
        'Note that the answer can only be "yes" or "no".'
    )
    task = "Given a web search query, retrieve relevant passages that answer the query"
    scores = []
    for document in documents:  # in the three parts in which its makers encode it
        parts = (
            f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n",
            f"<Instruct>: {task}\n<Query>: {query}\n<Document>: {document}",
            "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
        )
        logits = model(torch.tensor([[token for part in parts for token in tokenizer.encode(part)]])).logits
        yes, no = logits[0, -1, tokenizer.convert_tokens_to_ids(["yes", "no"])].tolist()
        scores.append(yes - no)
    return np.array(scores)


def their_results(folder):
    pooling = CASES[folder.name].pooling
    return their_vectors(folder, TEXTS, pooling) if pooling else their_scores(folder, QUERY, TEXTS)


def our_results(model):
    return model.embed(TEXTS) if model.bundle.manifest.model.task == "embed" else model.rerank(QUERY, TEXTS)
