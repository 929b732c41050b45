"""Reshapes a conversation until its template shows every message, or else refuses it.

What a template takes as it is stays as it is. A message is changed where it stands, so that the prompt of a
later turn still starts with that of an earlier one.
"""

import functools
import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

from kilnlm_runtime.chat.conversation import Message
from kilnlm_runtime.chat.marks import NOTHING, SIGNED, Marks, unsigned
from kilnlm_runtime.chat.template import ChatTemplate
from kilnlm_runtime.errors import PromptError
from kilnlm_runtime.tokenizer.added_tokens import AddedToken

Render = Callable[[Sequence[Message]], str]

_WORD = "27182{:0>7}8182"  # digits, which pass through `upper` and `tojson`
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "integer", "description": "x"}}}
_TOOL = {"type": "function", "function": {"name": "f", "description": "f", "parameters": _PARAMETERS}}
_CALL = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
_SAMPLES: dict[str, Message] = {
    **{role: {"role": role, "content": "?"} for role in ("system", "user", "assistant")},
    "silence": {"role": "assistant", "content": ""},
    "two_calls": {"role": "assistant", "content": "", "tool_calls": [_CALL] * 2},
    "text_and_call": {"role": "assistant", "content": "?", "tool_calls": [_CALL]},
    "thought_text_and_call": {"role": "assistant", "content": "?", "tool_calls": [_CALL], "thinking": "?"},
    "tool": {"role": "tool", "content": "?", "tool_call_id": _CALL["id"]},
}


class Images(Protocol):
    """Those of a conversation whose texts have a tag for each."""

    def parts(self, content: str) -> list[dict[str, str]]: ...

    def laid_out(self, rendered: str) -> str: ...


class Fitter:
    """Learns what its template takes by trying it on samples."""

    def __init__(self, source: str, constants: Mapping[str, str], added: Iterable[AddedToken]) -> None:
        self._marks = Marks(source, added)
        self.template = ChatTemplate(source, constants, self._marks.sign)
        self._sample = functools.cache(self._render_sample)

    def pieces(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any],
        goes_on: bool,
        check: Callable[[], None],
        images: Images | None = None,
    ) -> list[tuple[str, bool]]:
        """The prompt's text, in pieces that must be encoded apart, and whether each holds a real mark."""

        def render(messages: Sequence[Message], **changes: Any) -> str:
            shape = functools.partial(self._shaped, images=images)
            return self._render(
                messages, lambda m: self.template.render(m, {**variables, **changes}, goes_on, check, shape)
            )

        def lost(messages: Sequence[Message]) -> list[int]:
            tools = {"tools": tools[:1]} if isinstance(tools := variables.get("tools"), list) else {}
            return _lost(messages, render(_outline(messages), **tools))

        messages = self._fitted(
            [self._marks.sign_reasoning(m, goes_on and m is messages[-1]) for m in messages]
        )
        # Some templates drop a message only in certain places, such as the text of a call that is long past.
        if numbers := set(lost(messages)):
            parts = [_apart(m) if number in numbers else [m] for number, m in enumerate(messages)]
            messages = list(itertools.chain(*parts))
            messages = self._joined(messages) if 0 in numbers else messages
            if remaining := lost(messages):
                raise _dropped(messages[remaining[0]])
        return self._marks.pieces(images.laid_out(render(messages)) if images else render(messages))

    def _shaped(self, message: Message, images: Images | None = None) -> Message:
        """Templates have marks for a user's images, and the first of SmolVLM's takes nothing but parts."""
        if images and message["role"] == "user" and self._takes_parts:
            parts = images.parts(message["content"])
            if {"type": "image"} in parts:
                return {**message, "content": parts}
        return _in_one_part(message) if self._needs_parts else message

    @functools.cached_property
    def _takes_parts(self) -> bool:
        """Others show the list itself."""
        text = self._render_sample("user", _in_one_part)
        return _WORD.format(0) in text and (self._needs_parts or text == self._sample("user"))

    @functools.cached_property
    def _needs_parts(self) -> bool:
        shows = [_WORD.format(0) in self._render_sample("user", shape) for shape in (dict, _in_one_part)]
        return shows == [False, True]

    def _fitted(self, messages: Sequence[Message]) -> list[Message]:
        fitted: list[Message] = []
        for message in _one_call_each(messages) if self._refuses_two_calls(messages) else messages:
            role = "system" if message["role"] == "developer" else message["role"]
            if role == "system" and fitted and not self._shows("system user assistant system user"):
                if len(fitted) == 1 and fitted[0]["role"] == "system":
                    fitted[0] = _join(fitted[0], message)
                    continue
                role = "user"
            is_silent = role == "assistant" and not message["content"] and "tool_calls" not in message
            if not is_silent or message is messages[-1] or self._shows("user silence user"):
                fitted.append({**message, "role": role})
        if fitted and fitted[0]["role"] == "system" and not self._shows("system user"):
            fitted[0] = {**fitted[0], "role": "user"}
        return self._joined(fitted)

    def _joined(self, messages: Sequence[Message]) -> list[Message]:
        """Neighbours of one role become one message, if the template cannot keep them apart."""
        runs: list[list[Message]] = []
        for before, message in itertools.pairwise([{"role": None}, *messages]):
            role = before["role"] == message["role"] and "tool_calls" not in before and message["role"]
            if not (
                (role == "user" and (self.template.wants_turns or not self._shows("user user")))
                or (role == "assistant" and self._runs_on)
            ):
                runs.append([])
            runs[-1].append(message)
        return [_join(*run) for run in runs]

    def _render(self, messages: Sequence[Message], render: Render) -> str:
        """Gives the text that comes with a call a place, where the template has none for it."""
        messages, texts = list(messages), {}
        for number, message in enumerate(messages):
            if not message["content"] or "tool_calls" not in message:
                continue
            if self._runs_on and not self._shows("user text_and_call tool"):
                # The call's name carries a tag, by which its opening mark is found.
                first, *rest = message["tool_calls"]
                tag = f"{NOTHING}{number}{NOTHING}"
                first = {**first, "function": {**first["function"], "name": tag + first["function"]["name"]}}
                messages[number] = {**message, "content": "", "tool_calls": [first, *rest]}
                texts[tag] = message["content"]
            elif "thinking" in message and not self._sample("user thought_text_and_call tool"):
                messages[number] = {
                    **message,
                    "content": "",
                    "thinking": f"{message['thinking']}\n\n{message['content']}",
                }
        if not texts:
            return render(messages)
        parts, tags = re.split(f"({SIGNED})", render(messages)), re.compile(rf"{NOTHING}\d+{NOTHING}")
        for at in range(2, len(parts), 2):
            parts[at - 1] = "".join(texts.pop(tag, "") for tag in tags.findall(parts[at])) + parts[at - 1]
            parts[at] = tags.sub("", parts[at])
        return "".join(parts)

    @property
    def _runs_on(self) -> bool:
        """Whether an assistant's message that follows another gets no header of its own."""
        between = rf"{_WORD.format(1)}\s*{SIGNED}\s*{_WORD.format(2)}"
        return bool(re.search(between, self._sample("user assistant assistant")))

    def _refuses_two_calls(self, messages: Sequence[Message]) -> bool:
        has_two = any(len(message.get("tool_calls", ())) > 1 for message in messages)
        return has_two and not self._shows("user two_calls tool tool")

    def _shows(self, kinds: str) -> bool:
        """Whether all of a sample reaches the prompt, in order."""
        if not self._sample("user"):  # it needs variables that samples lack, so they tell nothing
            return True
        words = [word for each in _outline(_samples(kinds)) for word in _words(each)]
        places = [self._sample(kinds).find(word) for word in words]
        return places == sorted(places) and places[0] >= 0

    def _render_sample(self, kinds: str, shape: Callable[[Message], Message] | None = None) -> str:
        messages = _outline(_samples(kinds))
        try:
            return self.template.render(messages, {"tools": [_TOOL]}, shape=shape or self._shaped)
        except PromptError:
            return ""


def _in_one_part(message: Message) -> Message:
    return {**message, "content": [{"type": "text", "text": message["content"]}]}


def _samples(kinds: str) -> list[Message]:
    return [_SAMPLES[kind] for kind in kinds.split()]


def _outline(messages: Sequence[Message]) -> list[Message]:
    """The conversation with a word of its own for each text, and for each call's name."""
    words = map(_WORD.format, itertools.count())

    def outlined(message: Message) -> Message:
        message = {**message, "content": message["content"].strip() and next(words)}
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [{**c, "function": {**c["function"], "name": next(words)}} for c in calls]
        return message

    return list(map(outlined, messages))


def _words(outlined: Message) -> list[str]:
    names = [call["function"]["name"] for call in outlined.get("tool_calls", ())]
    return [outlined["content"], *names] if outlined["content"] else names


def _lost(messages: Sequence[Message], outline: str) -> list[int]:
    shown = set(re.findall(_WORD.format("[0-9]{7}"), outline))
    return [number for number, each in enumerate(_outline(messages)) if not shown.issuperset(_words(each))]


def _apart(message: Message) -> list[Message]:
    if "tool_calls" in message and message["content"]:
        return [{"role": "assistant", "content": message["content"]}, {**message, "content": ""}]
    return [{**message, "role": "user"} if message["role"] == "system" else message]


def _join(*messages: Message) -> Message:
    merged = {key: value for message in messages for key, value in message.items()}
    content = "\n\n".join(message["content"] for message in messages if message["content"])
    return merged | {"role": messages[0]["role"], "content": content}


def _one_call_each(messages: Sequence[Message]) -> list[Message]:
    """Each further call of a turn follows the result of the one before."""
    result: list[Message] = []
    waiting: list[Message] = []
    for message in messages:
        if message["role"] == "tool":
            result += [message, *waiting[:1]]
            del waiting[:1]
        else:
            calls = message.get("tool_calls", [])
            result += [*waiting, {**message, "tool_calls": calls[:1]} if calls else message]
            waiting = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[1:]]
    return result + waiting


def _dropped(message: Message) -> PromptError:
    what = f"the {message['role'][:40]}'s message {unsigned(message['content'])[:40]!r}"
    remedy = "Change its role"
    if "tool_calls" in message:
        what, remedy = "a call to a tool", "Use `chat` with `tools`, which writes calls as text"
    elif message["role"] == "tool":
        remedy = "Put it straight after the message that calls the tool"
    return PromptError(
        f"The chat template drops {what}. {remedy}, or supply another template "
        "(--chat-template, or `tokenizer.chat_template`)."
    )
