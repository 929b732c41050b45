"""The program in docs/hosting.md, which runs a bundle with no kilnlm."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np

import kilnlm
from tests.support.needs import exact_cpu
from tests.support.tiny_models import write_tiny

PAGE = (Path(__file__).parents[1] / "docs/hosting.md").read_text()
(PROGRAM,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


def assert_chats_as_kilnlm_does(bundle, lines):
    model, messages = kilnlm.load(bundle), []
    for line in lines:
        messages.append({"role": "user", "content": line})
        messages.append({"role": "assistant", "content": model.chat(messages, temperature=0).text})
    typed = "".join(f"{line}\n" for line in lines).encode()
    done = subprocess.run([sys.executable, "-c", PROGRAM, bundle], input=typed, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    answers = [message["content"] for message in messages[1::2]]
    assert all(answers) and done.stdout.decode() == "".join(f"{answer}\n" for answer in answers)


def test_it_is_short_and_needs_no_kilnlm():
    assert len(PROGRAM.splitlines()) < 64 and "kilnlm" not in PROGRAM


def test_two_turns_of_a_tiny_model(tmp_path):
    bias = np.full(300, -30.0)
    bias[ord("A") : ord("Z")], bias[257] = 0, -1  # letters, and sooner or later the end token
    gguf = write_tiny(tmp_path / "a.gguf", "qwen2", context=600, tensors={"output.bias": bias})
    bundle = kilnlm.export(gguf, tmp_path / "bundle", [exact_cpu()], graphs=["kv"])
    assert_chats_as_kilnlm_does(bundle, ["hi", "Zürich " + "#" * 300])
    full = subprocess.run([sys.executable, "-c", PROGRAM, bundle], input=b"#" * 700, capture_output=True)
    assert full.returncode == 1 and b"filled 600 positions" in full.stderr
