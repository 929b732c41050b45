"""Use a bundle in each way that kilnlm-runtime offers, and print the results. `wine.sh` runs this."""

import http.client
import json
import re
import subprocess
import sys

import kilnlm_runtime

COMMAND = [sys.executable, "-m", "kilnlm_runtime"]
PROMPT = "The capital of France is"
QUESTION = "Say 'café in Zürich' back to me."


def run(*arguments: str, typed: str = "") -> str:
    done = subprocess.run([*COMMAND, *arguments], input=typed.encode(), capture_output=True, timeout=200)
    if done.returncode:
        sys.exit(done.stderr.decode(errors="replace"))
    return done.stdout.decode().replace("\r\n", "\n")


def serve(bundle: str) -> str:
    command = [*COMMAND, "serve", bundle, "--port", "0"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE) as server:
        try:
            assert server.stderr
            ports = (re.search(rb"Listening on http://127.0.0.1:(\d+)", line) for line in server.stderr)
            connection = http.client.HTTPConnection(
                "127.0.0.1", int(next(filter(None, ports))[1]), timeout=200
            )
            request = {"model": "any", "prompt": PROMPT, "max_tokens": 8, "temperature": 0}
            headers = {"Content-Type": "application/json"}
            connection.request("POST", "/v1/completions", json.dumps(request), headers)
            return json.load(connection.getresponse())["choices"][0]["text"]
        finally:
            server.terminate()


def main(bundle: str) -> None:
    model = kilnlm_runtime.load(bundle)
    results = {
        "generate": model.generate(PROMPT, 8).text,
        "sample": model.generate(PROMPT, 8, temperature=1.0, seed=1).text,
        "chat": model.chat([{"role": "user", "content": QUESTION}], 16).text,
        "the command generate": run("generate", bundle, "Zürich, 京都, Zürich, 京都, Zürich,", "-n", "8"),
        "the command chat": run(
            "chat", bundle, "-n", "16", "--temperature", "0", typed=f"{QUESTION}\nAgain.\n"
        ),
        "the command serve": serve(bundle),
    }
    print(sys.platform)
    for name, text in results.items():
        print(f"{name}: {text!a}")


if __name__ == "__main__":
    main(sys.argv[1])
