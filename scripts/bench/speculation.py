"""Decoding with and without speculation, in turn, on trained weights and ordinary requests.

    python -m scripts.bench.speculation BUNDLE [--kind edits] [--draft BUNDLE] [--lookup PROGRAM GGUF]

PROGRAM is llama.cpp's `llama-lookup`, built for this CPU.
"""

import argparse
import re
import subprocess
from statistics import median

import kilnlm
from scripts.bench.speculation_tasks import TASKS

_LOOKUP_DRAFTS = (3, 8, 16)  # its best counts


def lookup_rate(program: str, gguf: str, prompt: str, tokens: int, threads: int, draft: int) -> float:
    options = f"-n {tokens} -t {threads} -c 2048 --temp 0 --no-escape --spec-draft-n-max {draft}".split()
    run = subprocess.run([program, "-m", gguf, "-p", prompt, *options], capture_output=True, check=True)
    return float(re.findall(rb"decoded .* speed:\s*([\d.]+)", run.stderr + run.stdout)[-1])


def measure(model: kilnlm.Model, request: str, options: argparse.Namespace) -> list[float]:
    """The plain rate, the ratio to it, the share of drafts that counted, and the ratio to the peer."""
    rounds = []
    for index in range(options.rounds):
        messages, order = [{"role": "user", "content": request}], (index % 2 == 0, index % 2 == 1)
        results = {on: model.chat(messages, options.tokens, speculate=on) for on in order}
        plain, drafted = results[False].timings, results[True].timings
        accepted = drafted.accepted_tokens / max(drafted.drafted_tokens, 1)
        rounds.append([plain.decode_rate, drafted.decode_rate / plain.decode_rate, accepted])
        if options.lookup:
            prompt = model.tokenizer.decode(results[False].prompt_tokens, special=True)
            program, gguf = options.lookup
            rates = (
                lookup_rate(program, gguf, prompt, options.tokens, options.threads, n) for n in _LOOKUP_DRAFTS
            )
            rounds[-1].append(drafted.decode_rate / max(rates))
    return [median(column) for column in zip(*rounds, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle")
    parser.add_argument("--kind", choices=list(TASKS), action="append")
    parser.add_argument("--draft")
    parser.add_argument("--target")
    parser.add_argument("--lookup", nargs=2, metavar=("PROGRAM", "GGUF"))
    for name, default in (("rounds", 3), ("threads", 2), ("tokens", 200)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    model = kilnlm.load(options.bundle, options.target, threads=options.threads, draft=options.draft)
    model.generate("Warm up", 8)
    print(
        "| Request | Plain, tokens/s | With drafts | Accepted |"
        + " Over llama.cpp's lookup |" * bool(options.lookup)
    )
    for kind in options.kind or TASKS:
        rows: dict[str, list[float]] = {}
        for name in [*TASKS[kind], f"median of {kind}"]:
            medians = [median(column) for column in zip(*rows.values(), strict=True)]
            rows[name] = measure(model, TASKS[kind][name], options) if name in TASKS[kind] else medians
            plain, ratio, accepted, *peer = rows[name]
            cells = [
                name,
                f"{plain:.1f}",
                f"{ratio:.2f}x",
                f"{accepted:.0%}",
                *(f"{each:.2f}x" for each in peer),
            ]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
