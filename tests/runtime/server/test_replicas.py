"""Two replicas on a local Ray, with one slot each."""

import ipaddress
import itertools
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from threading import Event

import openai
import psutil
import pytest

from kilnlm_runtime.model import Model
from tests.support.serving import serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # of `completions.create`

GREEDY = {"model": "tiny", "temperature": 0, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def server(tiny_bundle, tmp_path_factory):
    models = [tiny_bundle, f"twin={tiny_bundle}"]
    with serving(models, tmp_path_factory.mktemp("ray"), "--replicas", "2", "--slots", "1") as running:
        yield running
        started = processes(running)
    left = psutil.wait_procs(started, timeout=20)[1]
    assert [process for process in left if process.status() != psutil.STATUS_ZOMBIE] == []


def processes(server):
    return psutil.Process(server.process.pid).children(recursive=True)


def test_ray_keeps_to_loopback(server):
    connections = [each for process in processes(server) for each in process.net_connections()]
    addresses = {
        ipaddress.ip_address(end.ip) for each in connections for end in (each.laddr, each.raddr) if end
    }
    assert addresses
    assert all((getattr(address, "ipv4_mapped", None) or address).is_loopback for address in addresses)


def test_a_conversation_goes_back_to_the_replica_that_has_it(server, tiny_bundle):
    model = Model(tiny_bundle, threads=1)
    for topic in "ABCDEFGH":
        messages = [{"role": "user", "content": topic * 30}]
        chunks = server.client.chat.completions.create(messages=messages, max_tokens=5, stream=True, **GREEDY)
        answer = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert answer == model.chat(messages, 5, ignore_eos=True).text
        messages += [{"role": "assistant", "content": answer}, {"role": "user", "content": "WHY?"}]
        usage = server.client.chat.completions.create(messages=messages, max_tokens=1, **GREEDY).usage
        assert usage.prompt_tokens_details.cached_tokens > 30
    with pytest.raises(openai.BadRequestError, check=lambda error: error.param == "regex"):
        server.client.chat.completions.create(model="tiny", messages=messages, extra_body={"regex": "("})


def test_replicas_take_several_models_and_every_protocol(server):
    assert server.ollama.generate("twin", "A", options={"num_predict": 1}).model == "twin"
    asked = {"messages": [{"role": "user", "content": "A"}], "max_tokens": 1}
    assert server.anthropic.messages.create(model="tiny", **asked).model == "tiny"
    assert {model.name for model in server.ollama.ps().models} <= {"tiny", "twin"}
    with pytest.raises(openai.NotFoundError, match="This server has: tiny, twin"):
        server.client.chat.completions.create(model="other", **asked)


def test_a_killed_replica_fails_only_its_own_request_and_comes_back(server):
    enough = Event()

    def read(stream):
        with stream:
            return sum(1 for _ in itertools.takewhile(lambda _: not enough.is_set(), stream))

    endless = {"prompt": ["A"] * 2000, "max_tokens": 250, "stream": True, **GREEDY}
    with ThreadPoolExecutor(2) as pool:
        try:
            readers = [pool.submit(read, server.client.completions.create(**endless)) for _ in range(2)]
            next(each for each in processes(server) if "ServeReplica" in " ".join(each.cmdline())).kill()
            (lost,), (survivor,) = wait(readers, 60, FIRST_COMPLETED)
            assert lost.exception().code == "replica_lost"
            # The survivor's one slot is taken, so only a new replica can answer.
            reply = server.client.completions.create(prompt="B", max_tokens=3, timeout=120, **GREEDY)
            assert (reply.usage.completion_tokens, survivor.done()) == (3, False)
        finally:
            enough.set()
    assert survivor.result() > 0
    server.wait_for_load(running=0)
