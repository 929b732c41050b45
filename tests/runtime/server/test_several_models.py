"""Two models in one server that has room for one."""

import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import kilnlm
from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.model import Model
from tests.support.serving import serving
from tests.support.tiny_models import write_tiny

BUDGET_MIB = 120


@pytest.fixture(scope="module")
def bundles(tiny_bundle, windowed_bundle):
    return {"tiny": tiny_bundle, "other:7b": windowed_bundle}


@pytest.fixture(scope="module")
def server(bundles, tmp_path_factory):
    models = [bundles["tiny"], f"other:7b={bundles['other:7b']}"]
    with serving(models, tmp_path_factory.mktemp("several"), "--memory", f"{BUDGET_MIB}MiB") as running:
        running.at_the_start = loaded(running)
        yield running


def loaded(server):
    return {model["name"]: model["size"] for model in server.http.get("/api/ps").json()["models"]}


def complete(server, name, max_tokens=4, **fields):
    body = {"prompt": "HELLO", "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    return server.http.post("/v1/completions", json=body | {"model": name} | fields).json()


def test_a_model_is_chosen_by_name_and_loaded_on_first_use(server, bundles, tiny_gguf):
    assert server.at_the_start == {}
    assert [card.id for card in server.client.models.list()] == list(bundles)
    assert complete(server, "Tiny:latest")["model"] == "tiny"
    assert server.ollama.show("other:7b").details.family == "gemma3"
    for unknown in ("gpt-4", str(tiny_gguf), None):
        with pytest.raises(openai.NotFoundError, match="This server has: tiny, other:7b"):
            server.client.embeddings.create(model=unknown, input="A")
    assert list(loaded(server)) == ["tiny"]
    assert "no tokens for filling" in complete(server, "tiny", suffix="A")["error"]["message"]


def test_200_requests_that_alternate_all_succeed_within_the_budget(server, bundles):
    expected = {
        name: Model(path, threads=1).generate("HELLO", 4, ignore_eos=True).text
        for name, path in bundles.items()
    }

    def request(number):
        name = list(bundles)[number % 2]
        assert complete(server, name)["choices"][0]["text"] == expected[name]
        sizes = loaded(server)
        assert len(sizes) <= 1 and sum(sizes.values()) <= BUDGET_MIB << 20
        return server.resident_mib()

    resident = list(map(request, range(40)))  # each of these unloads the other model
    with ThreadPoolExecutor(6) as pool:
        resident += pool.map(request, range(160))
    assert max(resident) - resident[3] < 20


def test_a_model_is_not_unloaded_under_a_request_and_makes_way_after_it(server):
    endless = {"model": "tiny", "prompt": ["A"] * 2000, "max_tokens": 250, "ignore_eos": True}
    with ThreadPoolExecutor(1) as pool:
        with server.send(endless):
            server.wait_for_load(running=1)
            waiting = pool.submit(complete, server, "other:7b")
            server.wait_for_load(running=1, waiting=1)
            time.sleep(0.1)
            assert (list(loaded(server)), waiting.done()) == (["tiny"], False)
        assert waiting.result()["usage"]["completion_tokens"] == 4


def test_a_cache_cannot_outgrow_the_budget(server, tiny_bundle):
    """Each text keeps a page. Memory comes in pieces of 32 MiB, and the budget has room for one."""
    count = (36 << 20) // Bundle(tiny_bundle).module("cpu").plan.state.bytes(1)
    assert (
        len(complete(server, "tiny", 1, prompt=[f"{number:04}" for number in range(count)])["choices"])
        == count
    )
    assert loaded(server)["tiny"] < 64 << 20


def test_keep_alive(server):
    def wait_until_unloaded():
        deadline = time.monotonic() + 10
        while loaded(server):
            assert time.monotonic() < deadline
            time.sleep(0.01)

    assert server.ollama.generate("tiny", keep_alive="1h").done_reason == "load"
    assert server.ollama.ps().models[0].expires_at.timestamp() == pytest.approx(time.time() + 3600, abs=60)
    assert server.ollama.chat("other:7b", keep_alive=0).done_reason == "unload"
    assert list(loaded(server)) == ["tiny"]
    for short in (0, "50ms"):
        assert server.ollama.generate("tiny", "A", keep_alive=short, options={"num_predict": 1}).done
        wait_until_unloaded()


@pytest.mark.large
def test_an_answer_waits_when_two_busy_models_fill_the_budget(tmp_path):
    """Each prompt takes four pieces of memory, and its answer a fifth. The budget has room for eight."""
    wide = write_tiny(tmp_path / "wide.gguf", context=2048, depth=4, heads=16, kv_heads=16, head_size=256)
    bundle, prompt = Bundle(kilnlm.export(wide, tmp_path / "bundle", graphs=["kv"])), "ABCDEFGHIJ" * 100
    budget = 2 * (bundle.weight_bytes("cpu") + bundle.module("cpu").plan.scratch_with(1)) + (340 << 20)
    with Model(bundle, threads=1) as model:
        expected = model.generate(prompt, 50, ignore_eos=True).text
    options = "--memory", f"{budget >> 20}MiB", "--no-speculate"
    with (
        serving([f"a={bundle.path}", f"b={bundle.path}"], tmp_path, *options) as server,
        ThreadPoolExecutor(2) as pool,
    ):
        replies = list(pool.map(lambda name: complete(server, name, 50, prompt=prompt), "ab"))
    assert [reply.get("error") or reply["choices"][0]["text"] for reply in replies] == [expected] * 2
