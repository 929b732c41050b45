"""The commands that take an encoder."""

import json

import numpy as np
import pytest

import kilnlm
from tests.support.encoders import QUERY, TEXTS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_embed_takes_arguments_a_file_or_a_pipe(run, tiny_encoder, tmp_path, encoding):
    bundle, saved = tiny_encoder("bert") / "bundle", ("\r\n".join(TEXTS) + "\r\n\r\n").encode(encoding)
    (tmp_path / "texts.txt").write_bytes(saved)
    for arguments in (TEXTS, ["--file", tmp_path / "texts.txt"], []):
        status, out, _ = run("embed", bundle, *arguments, stdin=saved)
        vectors = np.float32(list(map(json.loads, out.splitlines())))
        assert status == 0 and (vectors == kilnlm.load(bundle).embed(TEXTS)).all()


def test_rerank_prints_the_best_first(run, tiny_encoder):
    bundle = tiny_encoder("bert-reranker") / "bundle"
    scores = kilnlm.load(bundle).rerank(QUERY, TEXTS)
    best = np.argsort(-scores)[:2]
    assert run("rerank", bundle, QUERY, *TEXTS, "--top", 2)[:2] == (
        0,
        "".join(f"{scores[at]:.4f}\t{TEXTS[at]}\n" for at in best),
    )
    first = json.loads(run("rerank", bundle, QUERY, *TEXTS, "--json")[1].splitlines()[0])
    assert first == {"index": best[0], "score": scores[best[0]], "text": TEXTS[best[0]]}


@pytest.mark.parametrize(
    ("arguments", "stdin", "said"),
    [
        (["embed"], b"a\n\nb\n", "Line 2 of the texts is empty"),
        (["embed", "a " * 500], b"", "`truncate`"),
        (["rerank", "a", "b"], b"", "`kilnlm embed`"),
        (["generate", "a"], b"", "`kilnlm embed`"),
        (["chat"], b"Hi\n", "`kilnlm embed`"),
        (["tune"], b"", "decoders only"),
    ],
)
def test_a_refusal_prints_no_result(run, tiny_encoder, tmp_path, monkeypatch, arguments, stdin, said):
    monkeypatch.chdir(tmp_path)
    status, out, err = run(arguments[0], tiny_encoder("bert") / "bundle", *arguments[1:], stdin=stdin)
    assert status and not out and said in err


def test_inspect_list_and_bench(run, tiny_encoder, tmp_path, monkeypatch):
    folder = tiny_encoder("bert-reranker")
    monkeypatch.setenv("KILNLM_CACHE", str(tmp_path))
    shown = run("inspect", folder / "model.gguf")[1]
    assert all(f"{device}: " in shown for device in ("cpu", "cuda", "vulkan")) and "no kernel" not in shown
    assert "rerank, with cls pooling" in run("inspect", folder / "bundle")[1]
    assert run("pull", f"mine={folder / 'bundle'}")[0] == 0
    assert run("list")[1].splitlines()[1].split()[-2] == "rerank"
    status, out, _ = run("bench", folder / "bundle", "--texts", 4, "--rounds", 1, "--profile", "--json")
    found = json.loads(out)
    assert status == 0 and found["rates"]["kilnlm"]["tokens_per_s"] > 0 and "attend" in found["profile"]
