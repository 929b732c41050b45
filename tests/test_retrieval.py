"""Trained encoders against transformers and llama.cpp, and the example in docs/retrieval.md."""

import functools
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import kilnlm
from kilnlm_exporter.bundling.kept import cached_bundle
from kilnlm_exporter.convert.to_gguf import checkpoint_folder
from kilnlm_exporter.verify.checks import verify
from tests.support import llama_server
from tests.support.encoders import their_scores, their_vectors
from tests.support.needs import require
from tests.support.serving import serving

pytestmark = pytest.mark.large

PAGE = (Path(__file__).parents[1] / "docs/retrieval.md").read_text("utf-8")
MINILM, MARCO = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [
    "Stoneware is fired at about 1,250 °C; it's watertight.",
    "Die Straße in Zürich führt zum Café.",
    "Керамику обжигают в печи.",
    "京都の窯で陶器を焼きます。",
    "도자기는 가마에서 굽는다",
    "يُحرق الفخار في الفرن",
    "मिट्टी के बर्तन भट्टी में पकाए जाते हैं",
    "เครื่องปั้นดินเผา 🙂",
    "def fire(kiln):\n\treturn kiln.heat * 0.85",
    "A glaze is a thin layer of glass. " * 25,
]


@functools.cache
def downloaded(name):
    try:
        return checkpoint_folder(name)
    except kilnlm.ModelFileError as error:
        require(False, f"a download: {error}")


def test_minilm_in_q8_0(tmp_path):
    theirs = their_vectors(downloaded(MINILM), TEXTS)
    gguf = kilnlm.convert(MINILM, tmp_path / "model.gguf", "q8_0")
    ours = kilnlm.load(bundle := cached_bundle(f"{MINILM}:Q8_0")).embed(TEXTS)
    assert (ours * theirs).sum(1).min() > 0.998
    # It tokenizes some of the other scripts differently.
    assert (llama_server.embeddings(gguf, TEXTS[:4], "mean") * theirs[:4]).sum(1).min() > 0.998
    assert verify(bundle, gguf, long=0).passed


def test_ms_marco_in_q8_0():
    theirs = their_scores(downloaded(MARCO), query := "How hot is stoneware fired?", TEXTS)
    ours = kilnlm.load(cached_bundle(f"{MARCO}:Q8_0")).rerank(query, TEXTS)
    assert np.abs(ours - theirs).max() < 0.1 and np.ptp(theirs) > 15


def test_the_example(tmp_path):
    ((command,), (program,)) = (re.findall(rf"```{kind}\n(.*?)```", PAGE, re.S) for kind in ("sh", "python"))
    models = shlex.split(command.replace("\\\n", ""))[2:]
    for model in models:
        downloaded(model.partition("=")[2].removesuffix(":Q8_0"))
    with serving(models, tmp_path) as server:
        program = program.replace("http://127.0.0.1:8000", server.address)
        done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    passage, answer = done.stdout.split("\n", 1)
    assert passage.startswith("Stoneware is fired") and "1,250" in answer
