"""Real clients against a server with trained weights."""

import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
import pytest
from pydantic import BaseModel, Field

import kilnlm
from kilnlm_exporter.convert.to_gguf import checkpoint_folder
from tests.support import llama_server
from tests.support.needs import exact_cpu, require
from tests.support.schemas import SCHEMAS, validate
from tests.support.serving import serving

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Each of these turns off something that a client would fetch or report.
OFFLINE = {
    **dict.fromkeys(
        ["LITELLM_LOCAL_MODEL_COST_MAP", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS", "LITELLM_LOCAL_BLOG_POSTS"],
        "True",
    ),
    **dict.fromkeys(["LITELLM_LOCAL_AUTOROUTER_PRESETS", "LITELLM_LOCAL_POLICY_TEMPLATES"], "True"),
    **dict.fromkeys(["HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"], "1"),
    **dict.fromkeys(["LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2", "HF_UPDATE_DOWNLOAD_COUNTS"], "false"),
    **dict.fromkeys(["NO_PROXY", "no_proxy"], "127.0.0.1"),
}
# Its command would first index thousands of public tasks. A process of its own starts with OFFLINE in force.
EVALUATE = """
import json, sys
from lm_eval.api.task import ConfigurableTask
from lm_eval.evaluator import evaluate
from lm_eval.models.openai_completions import LocalCompletionsAPI
url, tokenizer, task = sys.argv[1:]
options = {"model": "smol", "tokenizer": tokenizer, "batch_size": 4}
model = LocalCompletionsAPI(f"{url}/completions", "huggingface", **options)
results = evaluate(model, {"local": ConfigurableTask(config=json.loads(task))}, bootstrap_iters=0)
with open("samples.json", "w") as file:
    json.dump(results["samples"]["local"], file)
"""
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Oslo"]}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "The weather in a city.", "parameters": CITY}
ASKED = [{"role": "user", "content": "What is the weather in Oslo?"}]


@pytest.fixture(scope="module")
def checkpoint():
    try:
        return checkpoint_folder(NAME)
    except kilnlm.ModelFileError as error:
        require(False, f"a download: {error}")


@pytest.fixture(scope="module")
def gguf(checkpoint, tmp_path_factory):
    return kilnlm.convert(checkpoint, tmp_path_factory.mktemp("smol") / "smol.gguf")


@pytest.fixture(scope="module")
def server(gguf):
    bundle = kilnlm.export(gguf, gguf.with_name("bundle"), [exact_cpu()], graphs=["kv"])
    with serving(bundle, gguf.parent, "--slots", "20", "--context", "1024") as running:
        yield running


@pytest.fixture(autouse=True)
def offline(server, monkeypatch):
    def loopback_only(host, *arguments, look_up=socket.getaddrinfo, **options):
        assert host == "127.0.0.1", f"a client looked up {host}"
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    for name, value in OFFLINE.items():
        monkeypatch.setenv(name, value)


def test_sampled_answers_fit_their_schemas(server):
    def answer(name):
        format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMAS[name]}}
        messages = [{"role": "user", "content": f"Describe {name} in JSON."}]
        options = {"temperature": 1, "seed": 0, "max_tokens": 120, "response_format": format}
        return server.client.chat.completions.create(model="smol", messages=messages, **options).choices[0]

    with ThreadPoolExecutor(len(SCHEMAS)) as pool:
        ended = {
            n: c for n, c in zip(SCHEMAS, pool.map(answer, SCHEMAS), strict=True) if c.finish_reason == "stop"
        }
    assert len(ended) >= 18
    for name, choice in ended.items():
        validate(choice.message.content, SCHEMAS[name])


@pytest.mark.parametrize("responses_api", [False, True])
def test_a_langchain_agent_calls_a_tool_and_answers(server, responses_api):
    from langchain.agents import create_agent
    from langchain.agents.middleware import wrap_model_call

    asked = []

    def weather(city: Literal["Paris", "Oslo"]) -> str:
        """The weather in a city."""
        asked.append(city)
        return "It is snowing."

    @wrap_model_call
    def call_once(request, handler):
        """A model of this size was not trained on tools, so it is told when to use one."""
        choice = {"type": "function", "function": {"name": "weather"}}
        return handler(request.override(tool_choice="none" if asked else choice))

    model = chat_model(server, use_responses_api=responses_api, streaming=True)
    messages = create_agent(model, [weather], middleware=[call_once]).invoke({"messages": ASKED})["messages"]
    assert [message.type for message in messages] == ["human", "ai", "tool", "ai"]
    assert asked == ["Oslo"]
    assert "snow" in messages[-1].text


class Capital(BaseModel):
    """A country's capital."""

    city: str = Field(max_length=20)
    continent: Literal["Europe", "Asia"]


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain_gets_structured_output(server, method):
    answer = (
        chat_model(server).with_structured_output(Capital, method=method).invoke("The capital of France?")
    )
    assert answer.city == "Paris"


def chat_model(server, **options):
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(
        model="smol", base_url=server.url, api_key="none", temperature=0, max_tokens=60, **options
    )


@pytest.mark.large
def test_litellm_streams_a_call_and_knows_a_full_context(server, monkeypatch):
    import litellm

    monkeypatch.setattr(litellm, "disable_hf_tokenizer_download", True)
    where = {"model": "openai/smol", "api_base": server.url, "api_key": "none", "temperature": 0}
    tools = {"tools": [{"type": "function", "function": WEATHER}], "tool_choice": "required"}
    chunks = list(
        litellm.completion(messages=ASKED, stream=True, parallel_tool_calls=False, **tools, **where)
    )
    (choice,) = litellm.stream_chunk_builder(chunks).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", {"city": "Oslo"})
    with pytest.raises(litellm.ContextWindowExceededError, match="maximum context length is 1024 tokens"):
        litellm.completion(messages=[{"role": "user", "content": "word " * 2000}], **where)


@pytest.mark.large
def test_lm_eval_gets_the_log_likelihoods_of_transformers(server, checkpoint, tmp_path):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    questions = [
        {"start": "The capital of France is", "ends": ["Paris", "a large banana.", "Zürich"]},
        {"start": "One, two, three,", "ends": ["four, five", "ten", "and that is all.\n\nThe end"]},
        {
            "start": "<|im_start|>user\nSay yes.<|im_end|>\n<|im_start|>assistant\nYes",
            "ends": ["!", "no", "sir."],
        },
    ]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, questions)))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "data.jsonl"}, "cache_dir": "cache"},
        "test_split": "test",
        "num_fewshot": 0,
        "output_type": "multiple_choice",
        **{"doc_to_text": "start", "doc_to_choice": "ends", "doc_to_target": 0},
    }
    command = [sys.executable, "-c", EVALUATE, server.url, checkpoint, json.dumps(task)]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    samples = json.loads((tmp_path / "samples.json").read_text())
    assert len(samples) == len(questions)

    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    reference = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    for sample in samples:
        start = sample["doc"]["start"]
        for end, (found, greedy) in zip(sample["doc"]["ends"], sample["filtered_resps"], strict=True):
            tokens, known = torch.tensor(tokenizer.encode(f"{start} {end}")), len(tokenizer.encode(start))
            with torch.no_grad():
                scores = reference(tokens[None]).logits[0, known - 1 : -1].log_softmax(1)
            expected = scores.gather(1, tokens[known:, None]).sum().item()
            assert found == pytest.approx(expected, abs=0.015)  # the largest error measured is 0.004
            assert greedy == torch.equal(scores.argmax(1), tokens[known:])


def test_embeddings_are_those_of_llama_cpp(server, gguf):
    texts = ["The cat sat on the mat.", "Ein Text über Straßen, 京都", "word " * 300 + "end"]
    expected = llama_server.embeddings(gguf, texts, "last")
    found = [item.embedding for item in server.client.embeddings.create(model="smol", input=texts).data]
    cosines = np.array(found) @ expected.T
    assert cosines.diagonal().min() > 0.999 > cosines[~np.eye(3, dtype=bool)].max()
