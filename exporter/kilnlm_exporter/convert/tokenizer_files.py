"""A checkpoint's tokenizer files as GGUF metadata: whole for kilnlm, and approximated for llama.cpp."""

from pathlib import Path
from typing import Any

import msgspec
from gguf import TokenType

from kilnlm_exporter.convert import bert_tokenizers
from kilnlm_exporter.convert import tokenizer_stages as stages
from kilnlm_exporter.convert.checkpoint import read_json
from kilnlm_exporter.convert.generation_config import listed_ids, read_generation_config, sampling_metadata
from kilnlm_exporter.convert.pooling import read_prompts
from kilnlm_exporter.convert.tokenizer_definition import CheckpointTokenizer, load_tokenizer
from kilnlm_exporter.gguf.header import quoted
from kilnlm_exporter.tokenizer.checkpoint_keys import DEFINITION_KEY, EXTRAS_KEY, Extras
from kilnlm_runtime.errors import ModelFileError
from kilnlm_runtime.tokenizer.hf_tokenizers import BYTE_TOKEN, SPACE_MARK, LibraryEncoder, piece_ids

Json = dict[str, Any]

_IDLE_MERGE = f"{SPACE_MARK} {SPACE_MARK}"  # llama.cpp needs a merge, and no byte is spelt like this


def tokenizer_metadata(folder: Path, vocab: int, problems: list[str], is_bert: bool = False) -> Json:
    definition = read_json(folder, "tokenizer.json")
    if not definition:
        problems.append("it has no tokenizer.json, which `AutoTokenizer.save_pretrained` writes")
        return {}
    try:
        return (_bert_metadata if is_bert else _metadata)(folder, definition, vocab, problems)
    except (AttributeError, LookupError, TypeError, ValueError, msgspec.ValidationError) as error:
        raise ModelFileError(
            f"Cannot read the tokenizer files in {folder}: {error!r:.300}. Download them again."
        ) from error


def _metadata(folder: Path, definition: Json, vocab: int, problems: list[str]) -> Json:
    model = definition["model"]
    if "merges" not in model:
        problems.append(f"its tokenizer is {quoted(model.get('type'))}, not BPE")
        return {}
    if (needed := max(model["vocab"].values()) + 1) > vocab:
        problems.append(f"its tokenizer has {needed} tokens, but vocab_size is {vocab}")
        return {}
    for key in ("continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(key):
            problems.append(f"its tokenizer has a {key}")
    if read_json(folder, "tokenizer_config.json").get("split_special_tokens"):
        problems.append("its tokenizer reads control tokens as text (split_special_tokens)")

    tokenizer, generation = load_tokenizer(folder, definition, vocab), read_generation_config(folder)
    opening, closing = stages.surrounding_tokens(tokenizer.definition, problems)
    if not all(0 <= token < vocab for token in opening + closing):
        problems.append(f"its tokenizer adds the ids {quoted(opening + closing)}, but vocab_size is {vocab}")

    def declared(role: str) -> list[int]:
        named = tokenizer.ids.get(tokenizer.named.get(f"{role}_token", ""))
        listed = listed_ids(generation, f"{role}_token_id", vocab)
        return list(dict.fromkeys(listed if named is None else [named, *listed]))

    ends = declared("eos")
    values = _vocabulary(folder, tokenizer, vocab, problems) | {"add_bos_token": bool(opening)}
    roles = {"bos": opening + declared("bos"), "unknown": declared("unk"), "padding": declared("pad")}
    roles |= {"eos": ends, "eot": ends[1:], "eom": ends[2:]}
    values |= {f"{role}_token_id": found[0] for role, found in roles.items() if found}
    strips = stages.strips_space(tokenizer.definition, problems)
    extras = Extras(strips, tuple(closing), tuple(ends[3:]), tokenizer.named, *read_prompts(folder, problems))
    values |= {"add_eos_token": True} if closing and closing == ends[:1] else {}
    source = msgspec.json.encode(tokenizer.definition).decode()
    if not problems:
        _check_loads(source)
    return {
        **{f"tokenizer.ggml.{key}": value for key, value in values.items()},
        **_chat_templates(folder),
        **sampling_metadata(generation, vocab),
        DEFINITION_KEY: source,
        EXTRAS_KEY: msgspec.json.encode(extras).decode(),
    }


def _bert_metadata(folder: Path, definition: Json, vocab: int, problems: list[str]) -> Json:
    if (kind := definition["model"].get("type")) not in ("WordPiece", "Unigram"):
        problems.append(f"its tokenizer is {quoted(kind)}, not WordPiece or Unigram")
        return {}
    if (needed := max(piece_ids(definition["model"]["vocab"]).values()) + 1) > vocab:
        problems.append(f"its tokenizer has {needed} tokens, but vocab_size is {vocab}")
        return {}
    tokenizer = load_tokenizer(folder, definition, vocab)
    opening, closing = stages.surrounding_tokens(tokenizer.definition, problems, is_bert=True)
    if len(opening) != 1 or len(closing) != 1 or max(opening + closing) >= vocab:
        problems.append("its tokenizer does not put one of its tokens before a text, and one after")
        return {}
    definition = bert_tokenizers.as_loaded(folder, tokenizer.definition)
    tokens, types = _tokens(tokenizer, vocab)
    values = bert_tokenizers.gguf_values(definition, tokens, types)
    values |= {"bos_token_id": opening[0], "eos_token_id": closing[0], "seperator_token_id": closing[0]}
    values |= {"add_bos_token": True, "add_eos_token": True, "add_sep_token": True}
    extras = Extras(True, tuple(closing), (), tokenizer.named, *read_prompts(folder, problems))
    _check_loads(source := msgspec.json.encode(definition).decode())
    return {
        **{f"tokenizer.ggml.{key}": value for key, value in values.items()},
        DEFINITION_KEY: source,
        EXTRAS_KEY: msgspec.json.encode(extras).decode(),
    }


def _check_loads(source: str) -> None:
    try:
        LibraryEncoder(source)
    except Exception as error:  # the library has no class of its own
        raise ValueError(error) from error


def _vocabulary(folder: Path, tokenizer: CheckpointTokenizer, vocab: int, problems: list[str]) -> Json:
    model = tokenizer.definition["model"]
    tokens, types = _tokens(tokenizer, vocab)
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    values: Json = {"tokens": tokens, "token_type": types}
    listed = {"merges": [" ".join(pair) for pair in merges] or [_IDLE_MERGE]}
    if not model.get("byte_fallback"):
        name = stages.pre_tokenizer_name(tokenizer.definition, problems)
        return values | listed | {"model": "gpt2", "pre": name}
    values |= {"add_space_prefix": stages.adds_space_prefix(tokenizer.definition, problems)}
    if str(read_json(folder, "config.json").get("model_type")).startswith("gemma4") and merges:
        return values | listed | {"model": "gemma4"}
    # SentencePiece merges the pair whose result scores highest, so a score is minus a merge's rank.
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    scores = [-float(ranks.get(token, len(merges))) for token in tokens]
    return values | {"model": "llama", "pre": "default", "scores": scores}


def _tokens(tokenizer: CheckpointTokenizer, vocab: int) -> tuple[list[str], list[int]]:
    model = tokenizer.definition["model"]
    tokens, types = [f"[PAD{index}]" for index in range(vocab)], [TokenType.UNUSED] * vocab
    for text, index in tokenizer.ids.items():
        is_byte = model.get("byte_fallback") and BYTE_TOKEN.fullmatch(text)
        tokens[index], types[index] = text, TokenType.BYTE if is_byte else TokenType.NORMAL
    for token in tokenizer.definition["added_tokens"]:
        # Gemma adds its runs of spaces, which llama.cpp would print as they are spelt if user-defined.
        is_piece = model.get("byte_fallback") and SPACE_MARK in token["content"]
        if types[token["id"]] != TokenType.BYTE and (token["special"] or not is_piece):
            types[token["id"]] = TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
    if model.get("byte_fallback") and model.get("unk_token") in tokenizer.ids:
        types[tokenizer.ids[model["unk_token"]]] = TokenType.UNKNOWN
    return tokens, [int(type) for type in types]


def _chat_templates(folder: Path) -> Json:
    paths = {
        "default": folder / "chat_template.jinja",
        "tool_use": folder / "additional_chat_templates" / "tool_use.jinja",
    }
    templates: Json = {
        name: path.read_text("utf-8", "replace") for name, path in paths.items() if path.is_file()
    }
    if not templates:
        settings = read_json(folder, "chat_template.json") | read_json(folder, "tokenizer_config.json")
        given = settings.get("chat_template")
        templates = (
            {t["name"]: t["template"] for t in given} if isinstance(given, list) else {"default": given}
        )
    keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    return {
        key: templates[name]
        for name, key in keys.items()
        if isinstance(templates.get(name), str) and templates[name]
    }
