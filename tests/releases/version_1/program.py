"""A program written against the first release. It must never need a change.

    python program.py FOLDER       prints what it sees as JSON; FOLDER holds tiny.gguf and `bundle`

expected.json is what the release printed.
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
SAMPLING = {"temperature": 0.9, "top_k": 30, "top_p": 0.95, "min_p": 0.01, "seed": 5}
PENALTIES = {"repetition_penalty": 1.2, "presence_penalty": 0.3, "frequency_penalty": 0.1}


def through_python(folder):
    model = kilnlm.load(folder / "bundle", None, 1)
    result = model.generate(PROMPT, 12, "kv", True, logprobs=2)
    tokenizer = kilnlm.load_tokenizer(folder / "tiny.gguf")
    try:
        model.generate([1] * 200)
    except kilnlm.ContextFullError as error:
        too_long = isinstance(error, kilnlm.KilnError)
    return {
        "tokens": result.tokens,
        "text": result.text,
        "ending": [result.finish_reason, result.context_full, result.timings.prompt_tokens],
        "logprobs": [[each.token, round(each.logprob, 1), each.top[1][0]] for each in result.logprobs],
        "redecode": model.generate(PROMPT, max_tokens=8, mode="redecode").tokens,
        "sampled": model.generate(PROMPT, 12, **SAMPLING, **PENALTIES, logit_bias={7: 2.0}).tokens,
        "stream": "".join(model.stream(PROMPT, 12, stop=["zz"])),
        "batch": [each.tokens for each in model.generate_batch([PROMPT[:n] for n in range(1, 12)], 3)],
        "chat": model.chat(MESSAGES, 6).tokens,
        "chat stream": "".join(model.stream_chat(MESSAGES, max_tokens=6)),
        "full": len(model.generate([1] * 120, None, ignore_eos=True).tokens),
        "too long": too_long,
        "logits": model.logits(tokenizer.encode(PROMPT)).argmax(1).tolist(),
        "tokenizer": [tokenizer.encode_chat(MESSAGES), model.tokenizer.decode([104, 105, 257], special=True)],
    }


def through_commands(folder):
    command = [sys.executable, "-m", "kilnlm"]

    def run(*arguments, given=None):
        return subprocess.run(
            [*command, *arguments], input=given, check=True, capture_output=True, text=True
        ).stdout

    bundle, options = str(folder / "bundle"), ["--threads", "1", "--target", "x86-64-v3"]
    seen = {
        "generate": json.loads(run("generate", bundle, "1,2,3", "--ids", "-n", "5", "--json", *options))[
            "tokens"
        ],
        "chat": run("chat", bundle, "--system", "Be brief", "-n", "4", *options, given="Hello\n"),
        "inspect": json.loads(run("inspect", bundle, "--json"))["targets"]["x86-64-v3"]["memory"]["context"],
    }
    with subprocess.Popen(
        [*command, "serve", bundle, "--port", "0", *options], stderr=subprocess.PIPE
    ) as server:
        try:
            address = re.search(r"http://\S+", server.stderr.readline().decode())[0]
            for route, body in (
                ("completions", {"prompt": PROMPT}),
                ("chat/completions", {"messages": MESSAGES}),
            ):
                data = json.dumps(body | {"max_tokens": 4, "temperature": 0}).encode()
                reply = json.load(urllib.request.urlopen(f"{address}/{route}", data))
                choice = reply["choices"][0]
                text = choice["message"]["content"] if "message" in choice else choice["text"]
                seen[route] = [text, choice["finish_reason"], reply["usage"]["total_tokens"]]
        finally:
            server.terminate()
    return seen


def through_entry_points(folder):
    config = rt.Config("local-task")
    parameters = rt.ParameterIndex()
    parameters.load(str(folder / "bundle/model.irpa"))
    modules = [
        rt.create_io_parameters_module(config.vm_instance, parameters.create_provider(scope="model")),
        rt.create_hal_module(config.vm_instance, config.device),
        rt.VmModule.copy_buffer(config.vm_instance, (folder / "bundle/x86-64-v3.vmfb").read_bytes()),
    ]
    module = rt.load_vm_modules(*modules, config=config)[-1]

    def ints(values):
        return np.array(values, np.int32)

    def plain(value):
        return value.to_host().tolist()

    tokens, stop, seen = list(range(40, 52)), ints([-1] * 16), {}
    seen["redecode"] = plain(module.redecode(ints([tokens + [0] * 20])))[:12]
    seen["generate"] = plain(module.generate(ints(tokens), 6))
    seen["generate to the end"] = len(plain(module.generate(ints([1] * 125), 1000)))
    state = module.new_state(2)
    token, state = module.prefill(ints([tokens, [1] * 12, range(12)]), state)
    logits, state = module.logits(ints([tokens, [0] * 12, range(12)]), 9, state)
    rows = ints([[5, 6], [0, 1], [12, 12]])
    decoded, taken, state = module.decode(rows, 4, stop, state)
    amounts = np.array([1, 1, 0, 1, 0, 0], np.float32).view(np.int32)
    record = [*amounts, 0, 0, 0, 0, *np.array([0.3, 0.8], np.float32).view(np.int32)]
    sampled, _, state = module.sample(rows, 2, stop, ints([record, record]), state)
    stream, state = module.residual(rows, 1, state)
    ticks, state = module.profile(rows, state)
    return seen | {
        "prefill": plain(token),
        "logits": np.argmax(plain(logits), 1).tolist(),
        "decode": [plain(decoded), plain(taken)],
        "sample": plain(sampled),
        "residual": np.round(np.array(plain(stream))[:, :3], 2).tolist(),
        "profile": len(plain(ticks)),
    }


if __name__ == "__main__":
    home = Path(sys.argv[1])
    print(
        json.dumps(
            {part.__name__: part(home) for part in (through_python, through_commands, through_entry_points)}
        )
    )
