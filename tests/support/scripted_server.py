"""Run as a program, this is `kilnlm serve` with a model that writes what a script says.

All else is real. The engine runs a tiny model on the whole prompt, and each token that it picks is swapped
for the script's, which the job's grammar must allow.
"""

import json
import os
from pathlib import Path
from typing import NamedTuple

import kilnlm.cli
from kilnlm_runtime.errors import PromptError
from kilnlm_runtime.generation.job import Job
from kilnlm_runtime.tokenizer.tokenizer import Tokenizer
from tests.support.vocabularies import small_tokenizer

VOCAB = 300  # of the tiny model


class Script(NamedTuple):
    template: str
    control: list[str]  # the first starts a text, and the second ends an answer
    user_defined: list[str]
    replies: list[tuple[str, str]]  # the first whose cue is in the prompt is written, up to its end token

    def write(self, folder):
        """Returns the environment in which the server finds it."""
        (folder / "script.json").write_text(json.dumps(self))
        return {"SCRIPT_FOLDER": str(folder), "PYTHONPATH": os.pathsep.join(_search_path())}


def _search_path():
    return filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")])


def prompts(folder):
    return list(map(json.loads, (folder / "prompts.jsonl").read_text().splitlines()))


def _follow(folder):
    script = Script(*json.loads((folder / "script.json").read_text()))
    spare = VOCAB - 257 - len(script.control) - len(script.user_defined)
    control = [*script.control, *(f"<unused{number}>" for number in range(spare))]
    tokenizer = small_tokenizer(folder, control, script.user_defined, template=script.template)
    accept = Job.accept

    def scripted(job, *_):
        if job.done:
            return
        if not job.tokens:
            prompt = tokenizer.decode(job.prompt, special=True)
            with (folder / "prompts.jsonl").open("a") as file:
                print(json.dumps(prompt), file=file)
            reply = next(reply for cue, reply in script.replies if cue in prompt)
            job.script = tokenizer.encode(reply, add_bos=False)
        token, mask = job.script[len(job.tokens)], job.mask()
        forced_astray = job.tokens != job.script[: len(job.tokens)]
        if forced_astray or (mask is not None and not mask[token // 32] >> token % 32 & 1):
            job.error = PromptError(
                f"The grammar left the script after {tokenizer.decode(job.tokens, True)!r}."
            )
        accept(job, token)

    Tokenizer.load, Job.accept = lambda *_: tokenizer, scripted


if __name__ == "__main__":
    _follow(Path(os.environ["SCRIPT_FOLDER"]))
    kilnlm.cli.main()
