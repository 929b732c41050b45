"""A program written against format 2, for what that added. It must never need a change.

    python program.py FOLDER       prints what it sees as JSON; FOLDER holds tiny.gguf and `bundle`

expected.json is what it printed when the bundle was exported.
"""

import json
import re
import subprocess
import sys
import urllib.request
from pathlib import Path

import iree.runtime as rt
import numpy as np

import kilnlm

PROMPT = "The kiln is hot"
MESSAGES = [{"role": "user", "content": "Hello"}]
SCHEMA = {"type": "object", "properties": {"lit": {"type": "boolean"}}, "required": ["lit"]}
SCHEMA["additionalProperties"] = False
TOOLS = [{"type": "function", "function": {"name": "fire", "parameters": SCHEMA}}]


def through_python(folder):
    model = kilnlm.load(folder / "bundle", None, 1, 600)
    plain = model.generate(PROMPT, 8, ignore_eos=True, speculate=False, prompt_logprobs=0)
    called = model.chat(MESSAGES, 200, tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
    return {
        "context": model.context,
        "tokens": [plain.tokens, plain.timings.drafted_tokens, plain.timings.accepted_tokens],
        "prompt logprobs": [each.token for each in plain.prompt_logprobs],
        "stopped": model.generate(PROMPT, 8, stop_token_ids=plain.tokens[3:4]).tokens,
        "schema": json.loads(model.generate(PROMPT, 100, json_schema=SCHEMA).text),
        "regex": model.generate(PROMPT, 9, regex="[0-9]{3}").text,
        "tool": [called.finish_reason, called.tool_calls[0]["function"]["name"], called.message["role"]],
        "embedding": np.argsort(model.embed([PROMPT])[0])[-3:].tolist(),
    }


def through_the_server(folder):
    command = [sys.executable, "-m", "kilnlm", "serve", folder / "bundle", "--port", "0", "--slots", "9"]
    with subprocess.Popen([*command, "--no-speculate"], stderr=subprocess.PIPE) as server:
        try:
            address = re.search(r"http://[^/\s]+", server.stderr.readline().decode())[0]

            def post(route, **body):
                return json.load(urllib.request.urlopen(address + route, json.dumps(body).encode()))

            return {
                "tokenize": post("/tokenize", content="kiln")["tokens"],
                "detokenize": post("/detokenize", tokens=[104, 105])["content"],
                "embeddings": len(post("/v1/embeddings", input=PROMPT)["data"][0]["embedding"]),
                "responses": post("/v1/responses", input="Hello", max_output_tokens=16)["object"],
                "choices": len(post("/v1/completions", prompt=["a", "b"], n=2, max_tokens=2)["choices"]),
                "metrics": urllib.request.urlopen(f"{address}/metrics").status,
            }
        finally:
            server.terminate()


def through_entry_points(folder):
    config, parameters = rt.Config("local-task"), rt.ParameterIndex()
    parameters.load(str(folder / "bundle/model.irpa"))
    modules = [
        rt.create_io_parameters_module(config.vm_instance, parameters.create_provider(scope="model")),
        rt.create_hal_module(config.vm_instance, config.device),
        rt.VmModule.copy_buffer(config.vm_instance, (folder / "bundle/x86-64-v3.vmfb").read_bytes()),
    ]
    module, tokens = rt.load_vm_modules(*modules, config=config)[-1], list(range(40, 52))
    hidden, _ = module.hidden(np.array([tokens, [0] * 12, range(12)], np.int32), 9, module.new_state(1))
    cached = module.redecode_cached(np.array([tokens + [0] * 20], np.int32))
    return {"hidden": hidden.to_host().argmax(1).tolist(), "redecode_cached": cached.to_host()[:12].tolist()}


if __name__ == "__main__":
    parts = through_python, through_the_server, through_entry_points
    print(json.dumps({part.__name__: part(Path(sys.argv[1])) for part in parts}))
