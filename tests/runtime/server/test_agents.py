"""Real coding agents, on their default settings, against a scripted model with real chat templates."""

import json
import re
import subprocess

import pytest

import kilnlm
from tests.support import agents, llama_cpp_source
from tests.support.scripted_server import VOCAB, Script, prompts
from tests.support.serving import serving
from tests.support.tiny_models import write_tiny

pytestmark = pytest.mark.large

CONTEXT = 1 << 17
ASKED, SECRET, ANSWER = "What does note.txt say?", "marmalade-7041", "The note is read."
BEFORE, AFTER = "I should look.", "Now I know."  # the reasoning
# Each agent's shell tool. The arguments are not in their schema's order, and the first is the script's cue.
CALLS = {
    "codex": ("exec_command", {"max_output_tokens": 500, "cmd": "cat note.txt"}),
    "opencode": ("bash", {"timeout": 60000, "command": "cat note.txt"}),
}


def qwen35(name, arguments):
    listed = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return (
        llama_cpp_source.template("Qwen3.5-4B"),
        ["<|endoftext|>", "<|im_end|>", "<|im_start|>"],
        ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"],
        f"{BEFORE}\n</think>\n\n<tool_call>\n<function={name}>\n{listed}</function>\n</tool_call><|im_end|>",
        f"{AFTER}\n</think>\n\n{ANSWER}<|im_end|>",
    )


def gemma4(name, arguments):
    listed = ",".join(f"{key}:{json.dumps(value)}" for key, value in sorted(arguments.items()))
    listed = listed.replace('"', '<|"|>')
    return (
        llama_cpp_source.template("google-gemma-4-31B-it"),
        ["<bos>", "<turn|>", "<eos>", "<|turn>", "<|tool>", "<tool|>", "<|think|>"],
        [
            "<|channel>",
            "<channel|>",
            "<|tool_call>",
            "<tool_call|>",
            "<|tool_response>",
            "<tool_response|>",
            '<|"|>',
        ],
        f"<|tool_call>call:{name}{{{listed}}}<tool_call|><|tool_response>",
        f"{ANSWER}<turn|>",
    )


def gpt_oss(name, arguments):
    thinks = "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>".format
    header = f"commentary to=functions.{name} <|constrain|>json"
    marks = ("startoftext", "return", "call", "start", "end", "channel", "message", "constrain")
    return (
        llama_cpp_source.template("openai-gpt-oss-120b"),
        [f"<|{mark}|>" for mark in marks],
        [],
        f"{thinks(BEFORE)}{header}<|message|>{json.dumps(arguments, separators=',:')}<|call|>",
        f"{thinks(AFTER)}final<|message|>{ANSWER}<|return|>",
    )


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    """Each byte is a token, so an agent's first prompt has tens of thousands. A window keeps that quick."""
    path = tmp_path_factory.mktemp("agents") / "long.gguf"
    shape = {"depth": 1, "width": 32, "heads": 1, "kv_heads": 1, "keys": {"attention.sliding_window": 16}}
    write_tiny(path, "gemma3", vocab=VOCAB, context=CONTEXT, **shape)
    return kilnlm.export(path, path.with_name("bundle"), graphs=["kv"])


@pytest.fixture(scope="module", params=[qwen35, gemma4, gpt_oss])
def server(request, bundle, tmp_path_factory):
    calls = []
    for name, arguments in CALLS.values():
        *vocabulary, call, answer = request.param(name, arguments)
        calls.append((next(iter(arguments)), call))
    # opencode also asks for a title, with no tools.
    script = Script(*vocabulary, [(SECRET, answer), *calls, ("", answer)])
    folder = tmp_path_factory.mktemp("scripted")
    with serving(bundle, folder, "--context", str(CONTEXT), script=script) as running:
        running.reasons = BEFORE in call
        yield running


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """One for all the tests, as an agent takes seconds to set up a new one."""
    return tmp_path_factory.mktemp("home")


@pytest.mark.parametrize("agent", CALLS)
def test_an_agent_finishes_a_turn_with_a_tool_call(server, agent, home, tmp_path):
    finish_a_turn(server, agent, home, tmp_path, f"{SECRET} for {agent}", server.reasons)


@pytest.mark.parametrize("server", [gpt_oss], indirect=True)
def test_an_agent_does_so_in_anthropics_messages(server, home, tmp_path):
    finish_a_turn(server, "opencode", home, tmp_path, f"{SECRET} in Messages", True, sdk="anthropic")
    assert "/v1/messages 200" in server.log.read_text().splitlines()[-1]


def finish_a_turn(server, agent, home, tmp_path, note, reasons, **settings):
    name, arguments = CALLS[agent]
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    (tmp_path / "note.txt").write_text(note)
    assert getattr(agents, agent)(server.url, ASKED, tmp_path, home, **settings).strip() == ANSWER
    assert {line.split()[2] for line in server.log.read_text().splitlines() if "seconds=" in line} == {"200"}
    (last,) = (prompt for prompt in prompts(server.log.parent) if note in prompt)
    turn = last[last.rindex(ASKED) : last.index(note)]
    assert all(str(text) in turn for text in (name, *arguments, *arguments.values()))
    assert (BEFORE in turn) == reasons
    counts = re.findall(r"prompt_tokens=(\d+) cached_tokens=(\d+)", server.log.read_text())
    assert int(counts[-1][1]) > 0.95 * int(counts[-1][0])  # the second request goes on from the first
