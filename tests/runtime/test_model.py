import shutil
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import pytest

import kilnlm
import kilnlm_runtime
from kilnlm_exporter.models.architectures import open_model
from kilnlm_exporter.verify.reference import Reference
from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.errors import BundleError, ContextFullError, NumericalError, PromptError, UsageError
from kilnlm_runtime.generation.options import checked_options
from kilnlm_runtime.model import Model
from tests.support import llama_server
from tests.support.tiny_models import TEXT, write_tiny

END, CONTEXT, SEQ = 257, 256, 64
ERROR = 1e-4  # in a log-probability. The largest measured is 1.4e-5, as an F32 model's cache is f32
PROMPTS = [TEXT[start : start + size] for start, size in enumerate([1, 40, 7, 2, 33, 19, 5, 56, 12, 3, 26])]
QUESTION = [{"role": "user", "content": TEXT[:30]}]


@pytest.fixture
def model(tiny_bundle):
    return Model(tiny_bundle, threads=1)


@pytest.fixture(scope="module")
def reference_logits(tiny_gguf):
    source = open_model(tiny_gguf)
    return Reference(source.config, source.source).logits


@pytest.fixture(scope="module")
def reference(reference_logits):
    def before_each_token(result):
        return reference_logits(result.prompt_tokens + result.tokens[:-1])[len(result.prompt_tokens) - 1 :]

    return before_each_token


@pytest.fixture
def assert_greedy(reference):
    def check(result):
        logits = reference(result)
        assert (logits.max(1) - logits[np.arange(len(logits)), result.tokens]).max() < ERROR

    return check


def changed_bundle(folder, **changes):
    bundle = Bundle(folder)
    bundle.manifest = msgspec.structs.replace(bundle.manifest, **changes)
    return bundle


def count_rows(model, monkeypatch):
    """A list that gets the number of rows in each call that chooses tokens."""
    sizes, choose = [], model.engine.choose
    monkeypatch.setattr(model.engine, "choose", lambda rows, *a: sizes.append(len(rows)) or choose(rows, *a))
    return sizes


@pytest.mark.parametrize("mode", ["kv", "redecode"])
def test_greedy_tokens_follow_the_reference(model, assert_greedy, mode):
    result = model.generate(TEXT[:9], max_tokens=30, mode=mode, ignore_eos=True)
    assert (len(result.tokens), result.finish_reason, result.context_full) == (30, "length", False)
    assert result.text == model.tokenizer.decode(result.tokens)
    assert_greedy(result)
    timings = result.timings
    assert (timings.prompt_tokens, timings.cached_tokens, timings.decode_tokens) == (9, 0, 29)
    assert min(timings.prefill_rate, timings.decode_rate, timings.first_token_seconds) > 0


def test_the_tolerance_tells_a_slightly_wrong_model(model, tmp_path):
    wrong = open_model(write_tiny(tmp_path / "wrong.gguf", keys={"rope.freq_base": 1001.0}))
    tokens = list(TEXT.encode())
    assert np.abs(model.logits(tokens) - Reference(wrong.config, wrong.source).logits(tokens)).max() > ERROR


def test_ids_and_text_give_the_same(model):
    assert model.generate(np.array(list(b"HELLO"))).tokens == model.generate("HELLO").tokens


def test_greedy_decoding_takes_many_steps_in_a_call(model, monkeypatch):
    calls = count_rows(model, monkeypatch)
    model.generate("A", max_tokens=200, ignore_eos=True, speculate=False)
    assert 0 < len(calls) < 50


def test_the_joined_stream_is_the_text(model):
    stream = model.stream("HELLO", max_tokens=100, ignore_eos=True)
    pieces = list(stream)
    assert len(pieces) > 1
    assert "".join(pieces) == stream.result.text == model.generate("HELLO", 100, ignore_eos=True).text


@pytest.mark.parametrize(("mode", "positions"), [("kv", CONTEXT), ("redecode", SEQ)])
def test_running_out_of_room(model, assert_greedy, mode, positions):
    prompt = list(TEXT.encode() * 4)[: positions - 5]
    result = model.generate(prompt, max_tokens=50, mode=mode, ignore_eos=True)
    assert (len(result.tokens), result.finish_reason, result.context_full) == (5, "length", True)
    assert_greedy(result)
    for prompt in ([65] * positions, "A" * 100_000):
        with pytest.raises(ContextFullError, match=f"too long.* {positions} tokens"):
            model.generate(prompt, mode=mode)


@pytest.mark.parametrize("options", [{"mode": "kv"}, {"mode": "redecode"}, {"logprobs": 0}])
def test_any_end_token_stops_and_is_left_out(model, tiny_bundle, options):
    free = model.generate("HELLO", 20, ignore_eos=True, **options).tokens
    ends = model.tokenizer.settings() | {"end_tokens": [END, free[12], free[15]]}
    result = Model(changed_bundle(tiny_bundle, tokenizer=ends)).generate("HELLO", 20, **options)
    first = min(at for at, token in enumerate(free) if token in ends["end_tokens"])
    assert (result.tokens, result.finish_reason) == (free[:first], "stop")


def test_a_stop_string_across_tokens(model):
    options = {"max_tokens": 60, "ignore_eos": True}
    text = model.generate("HELLO", **options).text
    stop = text[20:26]
    stream = model.stream("HELLO", stop=["never", stop], **options)
    assert "".join(stream) == text[: text.index(stop)]
    assert stream.result.finish_reason == "stop"
    assert model.generate("HELLO", stop=text[-3:] + "never", **options).text == text


def test_sentencepiece_spaces_and_bos(tmp_path, tiny_bundle):
    words = [f"\u2581{number}" for number in range(41)]
    vocabulary = {
        "model": "llama",
        "tokens": ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *words],
        "token_type": [2, 3, 3] + [6] * 256 + [1] * 41,
        **dict.fromkeys(["pre", "merges", "bos_token_id", "eos_token_id", "add_bos_token"]),
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    kilnlm.export(write_tiny(tmp_path / "model.gguf", metadata=metadata), tmp_path / "bundle")
    model, options = kilnlm.load(tmp_path / "bundle"), {"max_tokens": 2, "logit_bias": {266: 100}}
    continuation = model.generate("1", **options)
    assert (continuation.prompt_tokens, continuation.text) == ([1, 260], " 7 7")
    assert model.generate("<s>1", **options).prompt_tokens == [1, 260]
    assert model.chat([{"role": "user", "content": "1"}], **options).text == "7 7"
    assert model.chat([{"role": "user", "content": "1"}], regex=" 7 8").text == " 7 8"
    with pytest.raises(UsageError, match="another vocabulary"):
        kilnlm.load(tiny_bundle, draft=tmp_path / "bundle")


def test_stop_token_ids(model):
    free = model.generate("HELLO", 20, ignore_eos=True).tokens
    result = model.generate("HELLO", 20, ignore_eos=True, stop_token_ids=[free[9]])
    assert (result.tokens, result.finish_reason) == (free[: free.index(free[9])], "stop")
    with pytest.raises(UsageError, match="stop_token_ids"):
        model.generate("A", stop_token_ids=[300])


def test_a_stop_string_that_is_a_control_token(model):
    result = model.generate("A", logit_bias={256: 100}, stop="<|im_start|>")
    assert (result.text, result.tokens, result.finish_reason) == ("", [256], "stop")


@pytest.mark.parametrize("seed", [-1, 2**32 - 1])
def test_llama_cpps_any_seed_is_random(model, seed):
    first, second = model.generate_batch(["A", "A"], 30, ignore_eos=True, temperature=5, seed=seed)
    assert first.tokens != second.tokens


def test_waiting_jobs_share_what_their_options_take(model):
    stops = [f"{number:03}" * 85 for number in range(64)]
    options = {"stop": stops, "logit_bias": dict.fromkeys(range(300), 1), "regex": "[a-z]{500}"}
    model.generate("A", 1, **options)
    tracemalloc.start()
    jobs = model.jobs.for_prompts(["A"] * 1000, checked_options(options))
    size = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert size < 2000 * len(jobs)


def test_the_context_is_chosen_at_load(tiny_bundle, model):
    assert kilnlm.load is kilnlm_runtime.load
    short = kilnlm.load(tiny_bundle, "cpu", 1, 40)
    assert len(short.generate("A", None, ignore_eos=True).tokens) == 39
    with pytest.raises(ContextFullError, match=f"context length is 40 tokens.*--context, up to {CONTEXT}"):
        short.generate("A" * 40)
    with pytest.raises(ContextFullError, match=r"Shorten it\.$"):  # nothing would give more room
        model.generate("A" * CONTEXT)


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_the_prompts_log_probabilities(model, reference_logits, max_tokens):
    prompt = list(TEXT.encode() * 4)[: CONTEXT - max_tokens]
    result = model.generate(prompt, max_tokens, ignore_eos=True, prompt_logprobs=1)
    logits = reference_logits(prompt[:-1])
    expected = (logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))[range(len(logits)), prompt[1:]]
    assert [entry.logprob for entry in result.prompt_logprobs] == pytest.approx(expected, abs=ERROR)
    assert len(result.tokens) == max_tokens


@pytest.mark.parametrize("pooling", ["last", "mean", "cls"])
def test_embeddings_follow_the_files_pooling_as_llama_cpp_does(tiny_bundle, tiny_gguf, pooling):
    texts = [TEXT[:3], (TEXT * 4)[: CONTEXT - 2], TEXT]
    expected = llama_server.embeddings(tiny_gguf, texts, pooling)
    summary = msgspec.structs.replace(Bundle(tiny_bundle).manifest.model, pooling=pooling)
    model = Model(changed_bundle(tiny_bundle, model=summary), threads=1)
    found = model.embed(texts)
    assert (found.dtype, model.embed([]).shape) == (np.float32, (0, 64))
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert len(model.embed(["A" * CONTEXT])) == 1
    with pytest.raises(ContextFullError):
        model.embed(["A" * (CONTEXT + 1)])


def test_zero_tokens(model):
    result = model.generate("A", max_tokens=0)
    assert (result.text, result.tokens, result.finish_reason) == ("", [], "length")


@pytest.mark.parametrize(
    "prompt", ["", [], [300], [5, -1], [1.5], [[1]], b"bytes", None, "\ud800"], ids=ascii
)
def test_a_bad_prompt_fails_at_the_call(model, prompt):
    for method in (model.generate, model.stream, model.logits):
        with pytest.raises(PromptError):
            method(prompt)


def test_a_bundle_with_one_graph(tiny_bundle):
    redecode = Model(changed_bundle(tiny_bundle, graphs=("redecode",)))
    assert len(redecode.generate("A", None, ignore_eos=True).tokens) == SEQ - 1
    with pytest.raises(UsageError, match="greedy tokens only"):
        redecode.generate("A", temperature=1.0)
    with pytest.raises(UsageError, match="--graph kv"):
        redecode.logits([1])
    with pytest.raises(UsageError, match="--graph redecode"):
        Model(changed_bundle(tiny_bundle, graphs=("kv",))).generate("A", mode="redecode")


def test_sampling_repeats_with_a_seed_alone_and_in_a_batch(model):
    options = {"max_tokens": 12, "temperature": 1.0, "top_k": 5, "ignore_eos": True}
    first = model.generate("A", seed=1, **options).tokens
    assert first == model.generate_batch(["HELLO", "A"], seed=1, **options)[1].tokens
    assert first != model.generate("A", seed=2, **options).tokens


def test_a_batch_decodes_64_at_once(model, assert_greedy, monkeypatch):
    calls, prompts = count_rows(model, monkeypatch), (PROMPTS * 6)[:64]
    results = model.generate_batch(prompts, max_tokens=25, ignore_eos=True, speculate=False)
    assert 64 in calls
    for prompt, result in zip(prompts, results, strict=True):
        assert (result.prompt_tokens, len(result.tokens)) == (model.tokenizer.encode(prompt), 25)
        assert_greedy(result)
    assert model.generate_batch([]) == []
    with pytest.raises(UsageError, match="list of prompts"):
        model.generate_batch("one prompt")


@pytest.mark.parametrize("size", range(2, 9))
def test_logits_in_a_batch_agree_with_logits_alone(model, reference, size):
    for result in model.generate_batch(PROMPTS[:size], max_tokens=6, logprobs=20, ignore_eos=True):
        alone = model.logits(result.prompt_tokens + result.tokens[:-1])[-6:]
        for logits in (alone, reference(result)):
            expected = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
            for row, entry in zip(expected, result.logprobs, strict=True):
                tokens, values = zip(*entry.top, strict=True)
                np.testing.assert_allclose(values, row[list(tokens)], atol=ERROR, rtol=0)


def test_a_later_turn_prefills_only_what_is_new(model, assert_greedy, monkeypatch):
    options = {"max_tokens": 8, "logit_bias": {65: 100}}  # an answer that tokenizes as it was generated
    first = model.chat(QUESTION, **options)
    messages = [*QUESTION, {"role": "assistant", "content": first.text}, {"role": "user", "content": "WHY?"}]
    rows = count_rows(model, monkeypatch)
    second = model.chat(messages, max_tokens=8, ignore_eos=True, speculate=False)
    assert second.timings.cached_tokens == len(first.prompt_tokens) + 7
    assert rows[0] == len(second.prompt_tokens) - second.timings.cached_tokens
    assert_greedy(second)


def test_reuse_ends_where_the_conversation_differs(model, assert_greedy):
    first = model.chat(QUESTION, 8, ignore_eos=True)
    assert model.chat(QUESTION, 8, ignore_eos=True).timings.cached_tokens == len(first.prompt_tokens) - 1
    edited = model.chat([{"role": "user", "content": TEXT[:20] + "?!"}], 8, ignore_eos=True)
    assert 20 < edited.timings.cached_tokens < 30
    assert_greedy(edited)
    model.logits([1, 2, 3])  # overwrites the cache
    assert model.chat(QUESTION, 8, ignore_eos=True).tokens == first.tokens


def test_a_conversation_is_never_cut_to_fit(model):
    with pytest.raises(ContextFullError):
        model.chat(QUESTION * 9)
    assert model.chat(QUESTION, ignore_eos=True).context_full


def test_an_open_stream_survives_other_calls(model, assert_greedy):
    stream = model.stream("HELLO", 40, ignore_eos=True, logprobs=0)
    next(stream)
    model.logits([1, 2, 3])
    next(stream)
    others = model.generate_batch(PROMPTS[:3], 5, ignore_eos=True)  # adds slots
    list(stream)
    for result in (stream.result, *others):
        assert_greedy(result)


def test_a_dropped_stream_frees_its_slot(model, monkeypatch):
    next(model.stream("HELLO", 200, ignore_eos=True, logprobs=0))
    positions = set()
    choose = model.engine.choose
    monkeypatch.setattr(
        model.engine, "choose", lambda rows, *a: positions.add(rows[0].position) or choose(rows, *a)
    )
    assert len(model.generate("A", 3, ignore_eos=True).tokens) == 3
    assert max(positions) < 3


@pytest.mark.parametrize("error", [KeyboardInterrupt(), NumericalError("not finite")], ids=repr)
def test_a_failed_step_leaves_the_model_usable(model, assert_greedy, monkeypatch, error):
    def fail(*arguments, choose=model.engine.choose):
        choose(*arguments)
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(model.engine, "choose", fail)
        with pytest.raises(type(error)):
            model.chat(QUESTION, 20, ignore_eos=True)
    assert_greedy(model.chat(QUESTION, 20, ignore_eos=True))


def test_threads_share_a_model(model, assert_greedy):
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(lambda prompt: model.generate(prompt, 20, ignore_eos=True), PROMPTS):
            assert_greedy(result)


def test_a_changed_tokenizer_file_is_damage(tiny_bundle, tmp_path):
    path = shutil.copytree(tiny_bundle, tmp_path / "bundle") / "tokenizer.json"
    path.write_bytes(path.read_bytes().replace(b'"ab"', b'"zz"'))
    with pytest.raises(BundleError, match=r"tokenizer\.json"):
        Model(path.parent)


def test_the_runtime_works_without_torch_and_the_compiler(model, tiny_bundle):
    program = f"""
import sys
sys.modules.update(dict.fromkeys(["torch", "iree.compiler", "iree.turbine", "gguf", "transformers"]))
import kilnlm, kilnlm.cli, kilnlm_runtime.server.process
model = kilnlm.load({str(tiny_bundle)!r})
model.chat([dict(role="user", content="HI")], 3, temperature=1.0)
print(model.generate("HELLO", 8).tokens)
sys.argv = ["kilnlm", "generate", {str(tiny_bundle)!r}, "HELLO"]
kilnlm.cli.main()
"""
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout
    assert output.decode().startswith(f"{model.generate('HELLO', 8).tokens}\n")
