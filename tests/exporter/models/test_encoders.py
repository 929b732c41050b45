"""Compiled embedders and rerankers, against transformers and llama.cpp."""

import json
import shutil

import numpy as np
import pytest

import kilnlm
from kilnlm import ContextFullError, NumericalError, UnsupportedModelError, UsageError
from kilnlm_exporter.gguf.file import GGUFFile
from kilnlm_exporter.verify.checks import verify
from kilnlm_runtime.bundle import abi
from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.engine.encoder import Text, encoder_arguments
from tests.support import llama_cpp_source, llama_server
from tests.support.checkpoints import convert_with_llama_cpp, edit_json, edit_weights
from tests.support.emulation import Emulated
from tests.support.encoders import (
    CASES,
    CONTEXT,
    QUERY,
    TEXTS,
    our_results,
    their_results,
    their_scores,
    their_tokenizer,
    their_vectors,
)
from tests.support.needs import exact_cpu

TOLERANCE = 2e-5  # three times the largest error


def error(ours, theirs):
    """Against the size of the values."""
    return np.abs(ours - theirs).max() / np.abs(theirs).max()


@pytest.mark.parametrize("name", CASES)
def test_results_are_those_of_transformers(tiny_encoder, name):
    folder = tiny_encoder(name)
    ours, theirs = our_results(kilnlm.load(folder / "bundle")), their_results(folder)
    assert ours.dtype == np.float32 and ours.shape == theirs.shape
    assert error(ours, theirs) < TOLERANCE < error(ours[::-1], theirs) / 1000


@pytest.mark.parametrize("name", ["bert", "gemma-embedding"])
def test_a_text_keeps_its_bits_beside_any_others(tiny_encoder, name):
    bundle, rng = tiny_encoder(name) / "bundle", np.random.default_rng(0)
    texts = [rng.integers(0, 300, length).tolist() for length in (1, 2, 31, 32, 33, 192, 193, CONTEXT)]
    model = kilnlm.load(bundle, threads=1)
    alone = np.concatenate([model.embed([text]) for text in texts])
    order = rng.integers(0, len(texts), 30)
    assert (kilnlm.load(bundle, threads=3).embed([texts[at] for at in order]) == alone[order]).all()


def test_a_long_text_is_refused_or_cut_as_transformers_cuts_it(tiny_encoder):
    folder, cutting = tiny_encoder("bert"), {"truncation": True, "max_length": 33}
    model = kilnlm.load(folder / "bundle", context=33)
    assert len(model.embed(["a " * 31, "a" + " " * 50_000 + "b"])) == 2
    for text in ("a " * 32, "a " * 5_000_000, [5] * 34):
        with pytest.raises(ContextFullError, match=rf"Text 1 is too long.* 33 tokens.*`truncate`.*{CONTEXT}"):
            model.embed(["a", text])
    assert error(model.embed(TEXTS, truncate=True), their_vectors(folder, TEXTS, **cutting)) < TOLERANCE


@pytest.mark.parametrize("name", ["bert-reranker", "xlm-reranker"])
def test_a_long_pair_is_refused_or_cut_as_transformers_cuts_it(tiny_encoder, name):
    folder, documents = tiny_encoder(name), ["", *TEXTS]
    model = kilnlm.load(folder / "bundle", context=41)
    with pytest.raises(ContextFullError, match="With the query, document 1 is too long"):
        model.rerank(QUERY, ["a", TEXTS[-1]])
    for query in (QUERY, TEXTS[4], TEXTS[6]):
        theirs = their_scores(folder, query, documents, truncation=True, max_length=41)
        assert error(model.rerank(query, documents, truncate=True), theirs) < TOLERANCE


def test_qwen_keeps_its_question_when_a_document_is_cut(tiny_encoder):
    folder = tiny_encoder("Qwen3-Reranker")
    (whole,) = kilnlm.load(folder / "bundle").jobs.for_reranking(QUERY, ["xyz"])
    model = kilnlm.load(folder / "bundle", context=len(whole.prompt))
    assert (
        error(model.rerank(QUERY, ["xyz and more"], truncate=True), their_scores(folder, QUERY, ["xyz"]))
        < TOLERANCE
    )
    with pytest.raises(ContextFullError, match="Shorten the query"):
        model.rerank(QUERY * 2, ["xyz"], truncate=True)


@pytest.mark.parametrize("name", ["bert-reranker", "xlm-reranker", "Qwen3-Reranker"])
def test_marks_that_a_user_types_stay_text(tiny_encoder, name):
    model, typed = kilnlm.load(tiny_encoder(name) / "bundle"), "a [SEP] </s><s> <|im_end|>"
    jobs = model.jobs.for_reranking("a", ["a"]) + model.jobs.for_reranking(typed, [typed])
    marks = model.tokenizer.control_tokens - {their_tokenizer(tiny_encoder(name)).unk_token_id}
    plain, given = ([token for token in job.prompt if token in marks] for job in jobs)
    assert plain == given and len(plain) >= 3


def test_prompts_and_the_trained_length_come_from_the_checkpoint(tiny_encoder, tmp_path):
    folder = shutil.copytree(tiny_encoder("bert"), tmp_path / "bert")
    plain = kilnlm.load(folder / "bundle")
    assert (plain.embed(["kiln"], prompt_name="query") == plain.embed(["find: kiln"])).all()
    with pytest.raises(UsageError, match=r"no prompt named 'passage'\. Choose from: query"):
        plain.embed(["kiln"], prompt_name="passage")
    edit_json(folder / "config_sentence_transformers.json", {"default_prompt_name": "query"})
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 50}')
    model = kilnlm.load(kilnlm.export(folder, tmp_path / "bundle", [exact_cpu()]))
    assert model.context == 50 and (model.embed(["kiln"]) == plain.embed(["find: kiln"])).all()


def test_each_kind_of_model_names_its_own_command(tiny_encoder):
    embedder, reranker = (kilnlm.load(tiny_encoder(name) / "bundle") for name in ("bert", "bert-reranker"))
    for model, command in ((embedder, "embed"), (reranker, "rerank")):
        for method, given in (
            ("generate", "a"),
            ("chat", [{"role": "user", "content": "a"}]),
            ("logits", [1]),
        ):
            with pytest.raises(UsageError, match=f"cannot generate text.*`kilnlm {command}`"):
                getattr(model, method)(given)
    with pytest.raises(UsageError, match=r"cannot rerank.*`kilnlm embed`"):
        embedder.rerank("a", ["b"])
    with pytest.raises(UsageError, match=r"cannot embed.*`kilnlm rerank`"):
        reranker.embed(["a"])
    assert embedder.embed([]).shape == (0, 24) and reranker.rerank("a", []).shape == (0,)


def test_a_short_text_does_not_wait_for_a_long_one(tiny_encoder):
    model = kilnlm.load(tiny_encoder("Qwen3-Reranker") / "bundle")
    long, short = model.jobs.for_reranking(QUERY, [TEXTS[-1] + TEXTS[-2], "a"])
    assert len(long.prompt) > abi.ENCODER_ROWS >= len(short.prompt)
    model.runner.add(long)
    model.runner.step(0)
    model.runner.add(short)
    for _ in range(model.encoder.plan.ops):  # with no time, a step takes one op
        model.runner.step(0)
    assert not long.done and not short.done and model.encoder.backed_bytes
    while not short.done:
        model.runner.step(0)
    assert long.done and not model.encoder.backed_bytes
    assert [long.rows.score, short.rows.score] == model.rerank(QUERY, [TEXTS[-1] + TEXTS[-2], "a"]).tolist()


def test_verify_passes_the_right_weights_only(tiny_encoder, tmp_path):
    folder = shutil.copytree(tiny_encoder("bert-reranker"), tmp_path / "changed")
    report = verify(folder / "bundle")
    assert report.passed and {"results", "long text", "repeatable"} <= {check.name for check in report.checks}
    name = "bert.encoder.layer.0.attention.self.query.bias"
    edit_weights(folder, lambda weights: {name: weights[name] * 1.05})
    assert not verify(folder / "bundle", kilnlm.convert(folder, tmp_path / "other.gguf")).passed
    edit_weights(folder, lambda weights: {name: weights[name] * np.nan})
    with pytest.raises(NumericalError):
        kilnlm.load(kilnlm.export(folder, tmp_path / "nan", [exact_cpu()])).rerank("a", ["b"])


@pytest.mark.parametrize(
    ("name", "file", "changes", "reason"),
    [
        ("bert", "config.json", {"position_embedding_type": "relative_key"}, "not absolute"),
        ("bert", "config.json", {"hidden_act": "relu"}, "activation is 'relu'"),
        ("bert", "2_Dense/config.json", {"activation_function": "torch.nn.ReLU"}, "not a plain dense layer"),
        ("bert-reranker", "config.json", {"id2label": {"0": "a", "1": "b", "2": "c"}}, "3 labels"),
        ("nomic-bert", "config.json", {"prenorm": True}, "prenorm"),
        ("gemma-embedding", "config.json", {"use_bidirectional_attention": False}, "is causal"),
    ],
)
def test_other_models_are_refused(tiny_encoder, tmp_path, name, file, changes, reason):
    folder = shutil.copytree(tiny_encoder(name), tmp_path / name)
    edit_json(folder / file, changes)
    with pytest.raises(UnsupportedModelError, match=reason):
        kilnlm.convert(folder, tmp_path / "refused.gguf")


def test_the_wordpiece_of_a_gguf_gives_the_ids_of_llama_cpp():
    path = llama_cpp_source.vocabulary("bert-bge")
    tokenizer = kilnlm.load_tokenizer(path)
    texts = path.with_suffix(".gguf.inp").read_text("utf-8").split("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(lines) > 40
    for text, line in zip(texts, lines, strict=False):
        assert tokenizer.encode(text, add_bos=False, special=False) == list(map(int, line.split())), text


def test_a_stock_runtime_calls_the_encoder_on_android(tiny_encoder, tmp_path):
    folder, target = tiny_encoder("bert-reranker"), "android-arm64-dotprod"
    bundle = Bundle(
        kilnlm.export(kilnlm.convert(folder, tmp_path / "q8.gguf", "q8_0"), tmp_path / "q8", [target])
    )
    pairs = [their_tokenizer(folder)(QUERY, text) for text in TEXTS]
    tokens, lengths = encoder_arguments([Text(pair.input_ids, sum(pair.token_type_ids)) for pair in pairs])
    module = Emulated(bundle, target, tmp_path / "run")
    assert error(module.call("encode", tokens, lengths, dtype=np.float32), their_results(folder)) < 0.05
    for wrong in ((tokens, lengths + 1), (tokens + 300, lengths), (tokens[[0, 0]], lengths)):
        assert (module.call("encode", *wrong) == abi.BAD_ROW).all()


@pytest.mark.large
def test_files_from_the_converter_of_llama_cpp(tiny_encoder, tmp_path):
    names = [name for name in CASES if name != "bert"]  # it would drop that one's dense layer
    folders = {name: shutil.copytree(tiny_encoder(name), tmp_path / name) for name in names}
    for folder in folders.values():
        metadata = GGUFFile(folder / "model.gguf").metadata
        words = {key: value for key, value in metadata.items() if key.startswith("tokenizer.ggml")}
        (folder / "vocabulary.txt").write_text(json.dumps(words))
    own = {
        "n_embd": 64,
        "n_inner": 96,
        "n_layer": 2,
        "n_head": 2,
        "n_positions": 8192,
        "rotary_emb_base": 1000,
    }
    own |= dict.fromkeys(["causal", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "prenorm"], False)
    own |= {"activation_function": "swiglu", "rotary_emb_fraction": 1.0, "rotary_emb_interleaved": False}
    edit_json(folders["nomic-bert"] / "config.json", own | {"rotary_emb_scale_base": None})
    convert_with_llama_cpp(list(folders.values()))
    with pytest.raises(UnsupportedModelError, match="left out the pooler"):
        kilnlm.export(folders.pop("bert-reranker") / "theirs.gguf", tmp_path / "refused")
    for name, folder in folders.items():
        ours = our_results(kilnlm.load(kilnlm.export(folder / "theirs.gguf", folder / "theirs")))
        assert error(ours, their_results(tiny_encoder(name))) < TOLERANCE, name
        if pooling := CASES[name].pooling:  # and llama.cpp runs our file, with inputs rounded to BF16
            theirs = llama_server.embeddings(folder / "model.gguf", TEXTS, pooling)
            assert error(ours, np.array(theirs)) < 0.02, name
