"""Measures what batches, prefix reuse, sampling, grammars, mixed steps and crowded cores gain or cost.

    python -m scripts.bench.serving BUNDLE [clients|batch|reuse|sampling|schemas|fairness|crowding]...

Each figure alternates with its baseline, and is the median of the rounds' ratios. Nothing speculates.
"""

import argparse
import http.client
import json
import random
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import jsonschema  # type: ignore[import-untyped]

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


@contextmanager
def server(settings: argparse.Namespace) -> Iterator[str]:
    """Gives its address."""
    command = [sys.executable, "-m", "kilnlm", "serve", settings.bundle, "--port", "0", "--no-speculate"]
    command += ["--threads", str(settings.threads)] if settings.threads else []
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            line = process.stderr.readline()
            if not (address := line.partition("http://")[2].partition("/")[0]):
                sys.exit(f"The server did not start: {line}")
            yield address
        finally:
            process.terminate()


def events(address: str, **fields: Any) -> Generator[Any]:
    """Those of a streamed completion, as they come. The last has the usage."""
    body = {
        "stream": True,
        "stream_options": {"include_usage": True},
        "reuse_prefix": False,
        "ignore_eos": True,
    }
    with closing(http.client.HTTPConnection(address)) as connection:
        connection.request("POST", "/v1/completions", json.dumps({"temperature": 0} | body | fields))
        with connection.getresponse() as response:
            if response.status != 200:
                sys.exit(f"The server refused: {response.read().decode()}")
            yield from (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))


def clients(settings: argparse.Namespace) -> None:
    """The total rate of streaming clients, from the first request to the last byte."""

    def complete(prompt: str, temperature: float) -> int:
        *_, last = events(address, prompt=prompt, max_tokens=settings.tokens, temperature=temperature)
        return int(last["usage"]["completion_tokens"])

    def rate(count: int, temperature: float) -> float:
        started = time.perf_counter()
        tokens = sum(pool.map(complete, PROMPTS[:count], [temperature] * count))
        return tokens / (time.perf_counter() - started)

    with server(settings) as address, ThreadPoolExecutor(4) as pool:
        for name, temperature in (("greedy", 0), ("sampled", 1)):
            rates = partial(rate, 4, temperature), partial(rate, 1, temperature)
            compare(f"four clients against one, {name}", "tokens/s", *rates, settings.rounds)


def batch(settings: argparse.Namespace) -> None:
    """The total rate of `generate_batch`, prefill included."""
    model = kilnlm.load(settings.bundle, threads=settings.threads)

    def rate(count: int) -> float:
        started = time.perf_counter()
        results = model.generate_batch(PROMPTS[:count], settings.tokens, ignore_eos=True, speculate=False)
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
        return (
            1000
            * model.chat(messages, 1, reuse_prefix=reuse_prefix, speculate=False).timings.first_token_seconds
        )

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
        return (
            1000
            / model.generate(PROMPTS[0], 64, ignore_eos=True, speculate=False, **options).timings.decode_rate
        )

    for name, options in SAMPLERS.items():
        steps = partial(step, options), partial(step, {})
        compare(f"{name}, against greedy", "ms a step", *steps, 3 * settings.rounds)


def schemas(settings: argparse.Namespace) -> None:
    """Two whole answers a round to each of 20 schemas, beside free ones as long, less prefill."""
    model = kilnlm.load(settings.bundle, threads=settings.threads)
    listed = json.loads((Path(__file__).parents[2] / "tests/support/schemas.json").read_text("utf-8"))
    bound, free = list[kilnlm.Timings](), list[kilnlm.Timings]()
    ended = valid = 0
    for number, (name, schema) in enumerate(listed.items(), 1):
        messages = [{"role": "user", "content": f"Describe {name} in JSON."}]
        while ended < 2 * settings.rounds * number:
            answer = partial(model.chat, messages, temperature=1.0, seed=len(bound), speculate=False)
            result = answer(300, json_schema=schema)
            bound.append(result.timings)
            free.append(answer(result.timings.decode_tokens + 1, ignore_eos=True).timings)
            if result.finish_reason == "stop":
                ended += 1
                valid += jsonschema.Draft202012Validator(schema).is_valid(json.loads(result.text))
    first, second = (
        sum(t.decode_tokens for t in timings) / sum(t.decode_seconds for t in timings)
        for timings in (bound, free)
    )
    print(f"{valid} of the {ended} answers that ended fit their schemas; {len(bound) - ended} were cut short")
    print(f"with a schema against without: {first:.4g} against {second:.4g} tokens/s, {first / second:.3f}x")

    def rate(**options: Any) -> float:
        return model.generate(
            PROMPTS[0], 64, temperature=1.0, seed=0, speculate=False, **options
        ).timings.decode_rate

    long_string = partial(rate, json_schema={"type": "string", "minLength": 2000})
    compare(
        "a schema that forces nothing",
        "tokens/s",
        long_string,
        partial(rate, ignore_eos=True),
        settings.rounds,
    )


def fairness(settings: argparse.Namespace) -> None:
    """A stream's pauses while 4,000 tokens are prefilled, and what that stream costs the prefill."""
    prompt = random.Random(0).choices(range(1000, 20_000), k=4000)
    pauses: list[float] = []

    def alone() -> float:
        started = time.perf_counter()
        list(events(address, prompt=prompt, max_tokens=1))
        return time.perf_counter() - started

    def beside_a_stream() -> float:
        arrivals: list[tuple[float, int]] = []  # when tokens came, and how many
        warm, enough = threading.Event(), threading.Event()

        def listen() -> None:
            with closing(events(address, prompt=PROMPTS[0], max_tokens=4000, logprobs=0)) as stream:
                for event in stream:
                    arrivals.append((time.perf_counter(), len(event["choices"][0]["logprobs"]["tokens"])))
                    if len(arrivals) == 40:
                        warm.set()
                    if enough.is_set():
                        return

        listening = pool.submit(listen)
        warm.wait(60)
        step = (arrivals[39][0] - arrivals[9][0]) / sum(count for _, count in arrivals[10:40])
        seconds = alone()
        enough.set()
        listening.result()
        pauses.append(max(after - before for (before, _), (after, _) in pairwise(arrivals[39:])) / step)
        return seconds

    with server(settings) as address, ThreadPoolExecutor(1) as pool:
        compare(
            "a prefill of 4,000 tokens, beside a stream against alone",
            "s",
            beside_a_stream,
            alone,
            settings.rounds,
        )
    print(f"the longest pause of each round, in usual steps: {', '.join(f'{p:.1f}' for p in pauses)}")


def crowding(settings: argparse.Namespace) -> None:
    """Decoding with too few cores, against one thread on an idle machine. Meant for two cores."""
    models = {threads: kilnlm.load(settings.bundle, threads=threads) for threads in (1, 2, 8)}

    def rate(threads: int) -> float:
        result = models[threads].generate(PROMPTS[0], settings.tokens, ignore_eos=True, speculate=False)
        return result.timings.decode_rate

    def beside_a_busy_process() -> float:
        with subprocess.Popen(
            [sys.executable, "-c", "print(flush=True)\nwhile True: pass"], stdout=subprocess.PIPE
        ) as busy:
            try:
                assert busy.stdout and busy.stdout.readline()
                return rate(2)
            finally:
                busy.kill()

    for name, crowded in (
        ("two threads beside a busy process", beside_a_busy_process),
        ("8 threads", partial(rate, 8)),
    ):
        compare(f"{name}, against one", "tokens/s", crowded, partial(rate, 1), settings.rounds)


def main() -> None:
    benchmarks = {
        benchmark.__name__: benchmark
        for benchmark in (clients, batch, reuse, sampling, schemas, fairness, crowding)
    }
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
