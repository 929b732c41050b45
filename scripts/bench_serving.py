"""Measures what batches, prefix reuse and sampling gain or cost on a bundle.

    python scripts/bench_serving.py BUNDLE [clients] [batch] [reuse] [sampling]

Each figure alternates with its baseline, and is the median of the rounds' ratios.
"""

import argparse
import http.client
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import kilnlm

TOPICS = ["rivers", "the moon", "a lost key", "two old friends", "bread", "a winter storm", "chess", "a map"]
PROMPTS = [f"Here is a long story about {topic}." for topic in TOPICS]
SAMPLERS: dict[str, dict[str, Any]] = {
    "temperature 1": {"temperature": 1.0},
    "temperature 0.7, top-p 0.9": {"temperature": 0.7, "top_p": 0.9},
    "temperature 1, top-p 0.95": {"temperature": 1.0, "top_p": 0.95},
    "all filters and penalties": {
        **{"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05},
        **{"repetition_penalty": 1.1, "presence_penalty": 0.1, "frequency_penalty": 0.1},
    },
}


def compare(
    title: str, unit: str, top: Callable[[], float], bottom: Callable[[], float], rounds: int
) -> None:
    pairs = [(top(), bottom()) for _ in range(rounds + 1)][1:]  # the first round warms up
    ratios = [a / b for a, b in pairs]
    first, second = (statistics.median(column) for column in zip(*pairs, strict=True))
    print(
        f"{title}: {first:.4g} against {second:.4g} {unit}, {statistics.median(ratios):.3f}x "
        f"({min(ratios):.2f} to {max(ratios):.2f})",
        flush=True,
    )


def clients(settings: argparse.Namespace) -> None:
    """The total rate of streaming clients, from the first request to the last byte."""
    command = [sys.executable, "-m", "kilnlm", "serve", settings.bundle, "--port", "0"]
    command += ["--threads", str(settings.threads)] if settings.threads else []

    def complete(prompt: str, temperature: float) -> int:
        body = {
            "prompt": prompt,
            "max_tokens": settings.tokens,
            "temperature": temperature,
            "ignore_eos": True,
        }
        connection = http.client.HTTPConnection(address)
        streaming = {"stream": True, "stream_options": {"include_usage": True}, "reuse_prefix": False}
        connection.request("POST", "/v1/completions", json.dumps(body | streaming))
        *_, usage, _done, _ = connection.getresponse().read().split(b"\n\n")
        connection.close()
        return int(json.loads(usage.removeprefix(b"data: "))["usage"]["completion_tokens"])

    def rate(count: int, temperature: float) -> Callable[[], float]:
        def measure() -> float:
            started = time.perf_counter()
            tokens = sum(pool.map(complete, PROMPTS[:count], [temperature] * count))
            return tokens / (time.perf_counter() - started)

        return measure

    with (
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server,
        ThreadPoolExecutor(4) as pool,
    ):
        try:
            assert server.stderr
            line = server.stderr.readline()
            if not (address := line.partition("http://")[2].partition("/")[0]):
                sys.exit(f"The server did not start: {line}")
            for name, temperature in (("greedy", 0), ("sampled", 1)):
                title = f"four clients against one, {name}"
                compare(title, "tokens/s", rate(4, temperature), rate(1, temperature), settings.rounds)
        finally:
            server.terminate()


def batch(settings: argparse.Namespace) -> None:
    """The total rate of `generate_batch`, prefill included."""
    model = kilnlm.load(settings.bundle, threads=settings.threads)

    def rate(count: int) -> float:
        started = time.perf_counter()
        results = model.generate_batch(PROMPTS[:count], settings.tokens, ignore_eos=True)
        return sum(len(result.tokens) for result in results) / (time.perf_counter() - started)

    compare("a batch of 8 against 1", "tokens/s", lambda: rate(8), lambda: rate(1), settings.rounds)


def reuse(settings: argparse.Namespace) -> None:
    """The time to the first token of a short turn, after a conversation of 1,000 tokens."""
    model = kilnlm.load(settings.bundle, threads=settings.threads)
    history: list[dict[str, str]] = []
    while not history or len(model.tokenizer.encode_chat(history)) < 1000:
        question = f"Tell me about {TOPICS[len(history) // 2 % len(TOPICS)]}."
        history.append({"role": "user", "content": question})
        history.append({"role": "assistant", "content": model.chat(history, 48, ignore_eos=True).text})

    def first_token(question: str, reuse_prefix: bool) -> float:
        messages = [*history, {"role": "user", "content": question}]
        if reuse_prefix:  # leave the cache as the last turn left it, with nothing of the next one
            model.chat(history, 1, template_variables={"add_generation_prompt": False})
        return 1000 * model.chat(messages, 1, reuse_prefix=reuse_prefix).timings.first_token_seconds

    compare(
        f"first token after {len(model.tokenizer.encode_chat(history))} tokens, no reuse against reuse",
        "ms",
        lambda: first_token("Which of those did you like best?", False),
        lambda: first_token("Which of those did you like best?", True),
        settings.rounds,
    )


def sampling(settings: argparse.Namespace) -> None:
    model = kilnlm.load(settings.bundle, threads=settings.threads)

    def step(options: dict[str, Any]) -> float:
        return 1000 / model.generate(PROMPTS[0], 64, ignore_eos=True, **options).timings.decode_rate

    for name, options in SAMPLERS.items():
        steps = partial(step, options), partial(step, {})
        compare(f"{name}, against greedy", "ms a step", *steps, 3 * settings.rounds)


def main() -> None:
    benchmarks = {benchmark.__name__: benchmark for benchmark in (clients, batch, reuse, sampling)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle")
    parser.add_argument("names", nargs="*", help="the benchmarks to run; by default, all")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--tokens", type=int, default=128, help="for each client, or each row of a batch")
    parser.add_argument("--rounds", type=int, default=5)
    settings = parser.parse_args()
    if unknown := set(settings.names) - benchmarks.keys():
        parser.error(f"no benchmark is named {', '.join(unknown)}")
    for name in settings.names or benchmarks:
        benchmarks[name](settings)


if __name__ == "__main__":
    main()
