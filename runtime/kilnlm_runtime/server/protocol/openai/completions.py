"""POST /v1/completions"""

from collections.abc import Sequence

from kilnlm_runtime.generation.job import Job
from kilnlm_runtime.generation.options import Alternatives, OptionError
from kilnlm_runtime.generation.prompt_rows import Scores
from kilnlm_runtime.generation.prompts import Prompt
from kilnlm_runtime.generation.results import TokenLogprob
from kilnlm_runtime.server.protocol import requests
from kilnlm_runtime.server.protocol.fields import Json
from kilnlm_runtime.server.protocol.openai.choices import ChoicesBody, ChoicesReply
from kilnlm_runtime.server.protocol.replies import Reply
from kilnlm_runtime.server.protocol.requests import Prompts, Request, Served
from kilnlm_runtime.server.worker import Progress
from kilnlm_runtime.tokenizer.infill import Gap
from kilnlm_runtime.tokenizer.tokenizer import Decoder


class _Body(ChoicesBody, kw_only=True):
    prompt: Prompts
    logprobs: Alternatives | None = None
    echo: bool = False
    suffix: str = ""


def read(fields: Json, served: Served) -> Reply:
    body, given = requests.split_generation(fields, _Body)
    if body.tools or body.tool_choice not in (None, "none", "auto"):
        raise OptionError("`tools` need a conversation. Send them to /v1/chat/completions.", "tools")
    prompts = requests.prompt_list(body.prompt, "prompt", body.n)
    logprobs = body.n_probs or body.logprobs
    scores = {"logprobs": logprobs, "prompt_logprobs": logprobs if body.echo else None}
    if body.suffix and (body.echo or not all(isinstance(prompt, str) for prompt in prompts)):
        raise OptionError("`suffix` goes with a prompt of text, and without `echo`.", "suffix")
    request = Request(
        {"max_tokens": 16} | scores | given,
        prompts=[Gap(prompt, body.suffix) for prompt in prompts] if body.suffix else prompts,
        copies=body.n,
        format=body.response_format,
    )
    return _Reply(served, request.jobs(served), body, prompts)


class _Reply(ChoicesReply):
    ID_PREFIX, WHOLE, CHUNK = "cmpl-", "text_completion", "text_completion"

    def __init__(self, served: Served, jobs: list[Job], body: _Body, prompts: list[Prompt]) -> None:
        super().__init__(served, jobs, body)
        self._echoed = prompts if body.echo else []
        self._offsets: dict[int, tuple[Decoder, int]] = {}  # of each choice that has begun

    def _content(self, choice: int) -> Json:
        job = self.jobs[choice]
        return self._piece(choice, job.result().text, job.logprobs, done=True)

    def _deltas(self, news: Progress) -> list[Json]:
        if self.jobs[news.choice].error:
            return []
        piece = self._piece(news.choice, "".join(part.text for part in news.parts), news.logprobs, news.done)
        return [piece] if piece["text"] or (piece["logprobs"] and piece["logprobs"]["tokens"]) else []

    def _no_delta(self) -> Json:
        return {"text": ""}

    def _piece(self, choice: int, text: str, logprobs: Sequence[TokenLogprob], done: bool) -> Json:
        job, entries = self.jobs[choice], list[TokenLogprob | None](logprobs)
        if choice not in self._offsets:
            self._offsets[choice] = self._tokenizer.decoder(at_start=bool(self._echoed)), 0
            if self._echoed:
                prompt = self._echoed[choice // self._copies]
                text = (
                    prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt, special=True)
                ) + text
            if isinstance(job.rows, Scores):
                entries = [None, *job.rows.logprobs, *entries]
        if self._echoed and done and job.end_logprob:  # evaluation harnesses cut the last entry off unseen
            entries.append(job.end_logprob)
        return {
            "text": text,
            "logprobs": None if job.options.logprobs is None else self._scores(choice, entries),
        }

    def _scores(self, choice: int, entries: Sequence[TokenLogprob | None]) -> Json:
        """None stands for the prompt's first token, which nothing predicts."""
        tokens = [entry.token if entry else self.jobs[choice].prompt[0] for entry in entries]
        (decoder, offset), offsets = self._offsets[choice], []
        for token in tokens:
            offsets.append(offset)
            offset += len(decoder.add(token))
        self._offsets[choice] = decoder, offset
        return {
            "tokens": list(map(self._token_name, tokens)),
            "token_logprobs": [entry and entry.logprob for entry in entries],
            "top_logprobs": [entry and self._top(entry) for entry in entries],
            "text_offset": offsets,
        }

    def _top(self, entry: TokenLogprob) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, value in entry.top:
            top.setdefault(self._token_name(token), value)  # two tokens may be spelled alike
        return top
