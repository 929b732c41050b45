"""Plays an answer, token by token, to a job that has a family's real chat template and no model."""

import json
import random

import msgspec
import numpy as np

from kilnlm_runtime.answers.dialect import Dialect
from kilnlm_runtime.generation.options import checked_chat_options
from kilnlm_runtime.generation.prompts import JobMaker
from tests.support import llama_cpp_source
from tests.support.vocabularies import small_tokenizer

NAMES = """<s> </s> <|im_start|> <|im_end|> <|eot_id|> <|start_header_id|> <|end_header_id|> <|end_of_text|>
    [INST] [/INST] [TOOL_CALLS] [ARGS] [CALL_ID] [TOOL_RESULTS] [THINK] [/THINK] <start_of_turn>
    <|tool_call|> <|tool_call_start|> <|tool_call_end|> <|turn> <turn|> <|tool_response> <|channel> <channel|>
    <|start|> <|end|> <|channel|> <|message|> <|constrain|> <|call|> <|return|>"""
CONTROL = NAMES.split()
GEMMA_MARKS = ["<|tool_call>", "<tool_call|>", '<|"|>']  # control tokens in a checkpoint, and not in a GGUF
ENDS = ("<|im_end|>", "<|eot_id|>", "<|end_of_text|>", "</s>", "<|tool_response>", "<|call|>")
STARTS = ("<tool_call>", "[TOOL_CALLS]", '{"name"', "<|tool_call", " to=functions.")
END = 258
QWEN, LLAMA = "Qwen-Qwen3-0.6B", "meta-llama-Llama-3.1-8B-Instruct"
GEMMA, GPT_OSS = "google-gemma-4-31B-it", "openai-gpt-oss-120b"
OTHER_NOTATIONS = ["Qwen3.5-4B", "Qwen3-Coder", GEMMA, "LFM2.5-8B-A1B"]
OWN_FORMAT = [
    *OTHER_NOTATIONS,
    "LFM2-8B-A1B",
    "ibm-granite-granite-3.3-2B-Instruct",
    GPT_OSS,
    "Qwen-Qwen2.5-7B-Instruct",
    QWEN,
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use",
    "ibm-granite-granite-4.0",
    LLAMA,
    "meta-llama-Llama-3.2-3B-Instruct",
    "mistralai-Mistral-Nemo-Instruct-2407",
    "Mistral-Small-3.2-24B-Instruct-2506",
    "mistralai-Ministral-3-14B-Reasoning-2512",
    "unsloth-mistral-Devstral-Small-2507",
]
GENERIC = [
    "HuggingFaceTB-SmolLM3-3B",
    "google-gemma-2-2b-it",
    "microsoft-Phi-3.5-mini-instruct",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
]
SCHEMAS = {
    "find": {
        "type": "object",
        "properties": {"text": {"type": "string", "maxLength": 40}, "in": {"$ref": "#/$defs/range"}},
        "required": ["text"],
        "$defs": {"range": {"type": "array", "items": {"enum": [1, 2, None]}, "maxItems": 2}},
    },
    "find_all": {"type": "object", "properties": {}},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": each}} for name, each in SCHEMAS.items()
]
QUESTION = {"role": "user", "content": "WHERE?"}


class Family:
    def __init__(self, manifest, folder, name, pieces):
        """`pieces` are more tokens."""
        control = CONTROL + [mark for mark in GEMMA_MARKS if mark not in pieces]
        self.tokenizer = small_tokenizer(folder, control, pieces, template=llama_cpp_source.template(name))
        self.closing = getattr(Dialect(self.tokenizer).reasoning, "closing", None)
        model = msgspec.structs.replace(manifest.model, vocab=len(self.tokenizer))
        self._maker = JobMaker(msgspec.structs.replace(manifest, model=model), self.tokenizer, 500_000)

    def job(self, messages=(QUESTION,), **options):
        return self._maker.for_turn(messages, *checked_chat_options(options))[0]

    def prompt(self, messages, **options):
        return self.tokenizer.decode(self.job(messages, **options).prompt, special=True)

    def written(self, calls):
        """The calls as the template itself writes them."""
        prompt = self.prompt(conversation(calls), tools=TOOLS)
        text = prompt[prompt.index("WHERE?") :]
        start = min(text.index(mark) for mark in STARTS if mark in text)
        text = text[start:]
        return text[: min(text.index(end) for end in ENDS if end in text)]

    def tokens(self, text):
        """A token for each byte, but for the control tokens outside the arguments."""
        pieces = text.replace(" [ARGS]", "\0").split("\0")
        tokens = [self.tokenizer.encode(piece, add_bos=False) for piece in pieces]
        joined = [*tokens[0], *(token for rest in tokens[1:] for token in [*b" [ARGS]", *rest])]
        return [byte for token in joined for byte in self.tokenizer.token_bytes(token) or [token]]

    def play(self, tokens, **options):
        """With log-probabilities nothing is forced, so the script alone cuts the text."""
        job, parts = self.job(logprobs=0, **options), []
        for token in [*(self.tokens(tokens) if isinstance(tokens, str) else tokens), END]:
            assert job.done or token in self.allowed(job), f"masked after {self.tokenizer.decode(job.tokens)}"
            job.accept(token)
            parts += job.take_parts()
        result = job.result()
        for kind, whole in {"text": result.text, "reasoning": result.reasoning or ""}.items():
            assert "".join(part.text for part in parts if part.kind == kind) == whole
        if result.finish_reason != "length":
            streamed = "".join(part.text for part in parts if part.kind in ("call", "arguments"))
            assert streamed == "".join("".join(call["function"].values()) for call in result.tool_calls)
        return result

    def ramble(self, seed, start="", **options):
        """After `start`, takes any token that the mask allows."""
        job, rng = self.job(**options), random.Random(seed)
        for token in self.tokenizer.encode(start, add_bos=False):
            assert token in self.allowed(job)
            job.accept(token)
        seen = job.reasoning_tokens
        while not job.done:
            # It leaves any reasoning at once, as chance would never close it.
            closing = (
                self.tokenizer.encode(self.closing, add_bos=False) if job.reasoning_tokens > seen else []
            )
            for token in closing or [rng.choice(self.allowed(job))]:
                job.accept(token)
            seen = job.reasoning_tokens if closing else seen
        return job.result()

    def allowed(self, job):
        mask = job.mask()
        if mask is None:
            return range(len(self.tokenizer))
        return np.unpackbits(mask.view(np.uint8), bitorder="little").nonzero()[0].tolist()


def conversation(calls, result="FOUND"):
    listed = [
        {
            "id": f"call_{n}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(arguments)},
        }
        for n, (name, arguments) in enumerate(calls)
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": result} for call in listed]
    return [QUESTION, {"role": "assistant", "content": None, "tool_calls": listed}, *results]


def calls_of(result):
    return [
        (call["function"]["name"], json.loads(call["function"]["arguments"])) for call in result.tool_calls
    ]
