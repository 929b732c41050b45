"""POST /tokenize and /detokenize, in llama.cpp's words and in vLLM's."""

from kilnlm_runtime.generation.options import OptionError, checked
from kilnlm_runtime.generation.prompts import Check
from kilnlm_runtime.model import Model
from kilnlm_runtime.server.protocol.fields import Json
from kilnlm_runtime.server.protocol.replies import Reply
from kilnlm_runtime.server.protocol.requests import Body


class _Text(Body):
    content: str | None = None
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False
    prompt: str | None = None
    add_special_tokens: bool | None = None


class _Tokens(Body):
    tokens: list[int]


class _Ready(Reply):
    def __init__(self, model: Model, content: Json) -> None:
        super().__init__(model, [])
        self._content = content

    def whole(self) -> Json:
        return self._content


def tokenize(fields: Json, model: Model, check: Check) -> Reply:
    body = checked(fields, _Text)
    if (body.content is None) == (body.prompt is None):
        raise OptionError("Give the text as either `content` or `prompt`.", "content")
    usual = body.add_special or body.prompt is not None
    framed = usual if body.add_special_tokens is None else body.add_special_tokens
    text, tokenizer = body.content or body.prompt or "", model.tokenizer
    ids = tokenizer.encode(text, None if framed else False, body.parse_special, check=check)
    tokens = (
        [{"id": id, "piece": _piece(tokenizer.token_bytes(id, special=True))} for id in ids]
        if body.with_pieces
        else ids
    )
    return _Ready(model, {"tokens": tokens, "count": len(ids), "max_model_len": model.context})


def detokenize(fields: Json, model: Model, check: Check) -> Reply:
    text = model.tokenizer.decode(checked(fields, _Tokens).tokens, special=True)
    return _Ready(model, {"content": text, "prompt": text})


def _piece(spelling: bytes) -> str | list[int]:
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return list(spelling)
