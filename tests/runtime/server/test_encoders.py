"""One server with an embedder and a reranker."""

import numpy as np
import ollama
import openai
import pytest

import kilnlm
from tests.support.encoders import QUERY, TEXTS
from tests.support.serving import serving

LONG = "a " * 1000


@pytest.fixture(scope="module")
def bundles(tiny_encoder):
    return {"embed": tiny_encoder("bert") / "bundle", "rerank": tiny_encoder("bert-reranker") / "bundle"}


@pytest.fixture(scope="module")
def server(bundles, tmp_path_factory):
    models = [f"{name}={bundle}" for name, bundle in bundles.items()]
    with serving(models, tmp_path_factory.mktemp("server")) as server:
        yield server


def rerank(server, route="/v1/rerank", **fields):
    return server.http.post(route, json={"model": "rerank", "query": QUERY, "documents": TEXTS} | fields)


def test_both_protocols_embed_with_the_bits_of_python(server, bundles):
    model, create = kilnlm.load(bundles["embed"]), server.client.embeddings.create
    expected = model.embed(TEXTS * 3)
    assert (
        np.float32([item.embedding for item in create(model="embed", input=TEXTS * 3).data]) == expected
    ).all()
    assert (np.float32(server.ollama.embed("embed", TEXTS * 3).embeddings) == expected).all()
    (item,) = create(model="embed", input=LONG, extra_body={"truncate": True, "prompt_name": "query"}).data
    assert (np.float32(item.embedding) == model.embed([f"find: {LONG}"], truncate=True)).all()
    assert (
        np.float32(server.ollama.embed("embed", LONG, True).embeddings) == model.embed([LONG], True)
    ).all()
    with pytest.raises(openai.BadRequestError, match="Text 0 is too long"):
        create(model="embed", input=LONG)
    with pytest.raises(ollama.ResponseError, match="`truncate`"):
        server.ollama.embed("embed", LONG)
    assert server.ollama.show("embed").capabilities == ["embedding"]


@pytest.mark.parametrize("route", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_reranking_gives_the_best_first(server, bundles, route):
    scores = kilnlm.load(bundles["rerank"]).rerank(QUERY, TEXTS)
    reply = rerank(
        server, route, documents=[{"text": text} for text in TEXTS], top_n=3, return_documents=True
    ).json()
    assert reply["results"] == [
        {
            "index": at,
            "relevance_score": pytest.approx(1 / (1 + np.exp(-scores[at]))),
            "document": {"text": TEXTS[at]},
        }
        for at in np.argsort(-scores)[:3]
    ]
    assert reply["model"] == "rerank" and reply["usage"]["total_tokens"] > 400


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"documents": ["a", LONG]}, "document 1 is too long"),
        ({"documents": ["a"] * 2049}, "more than 2048"),
        ({"documents": [{"image": "data:"}]}, "text"),
        ({"query": " "}, "query is empty"),
        ({"top_n": 0}, "top_n"),
        ({"model": "embed"}, "/v1/embeddings"),
    ],
)
def test_a_bad_ranking_is_refused(server, fields, said):
    reply = rerank(server, **fields)
    assert reply.status_code == 400 and said in reply.json()["error"]["message"]


def test_nothing_or_a_cut_document_is_ranked(server):
    assert rerank(server, documents=[]).json()["results"] == []
    assert rerank(server, documents=[LONG], truncate=True).json()["usage"]["total_tokens"] == 420


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/messages", "/api/chat"])
def test_chatting_names_the_right_route(server, route):
    body = {"model": "rerank", "messages": [{"role": "user", "content": "Hi"}]}
    reply = server.http.post(route, json=body | ({"max_tokens": 5} if "v1" in route else {}))
    assert reply.status_code == 400 and "/v1/rerank" in reply.text
