import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kilnlm_runtime.cli import generation as shared
from kilnlm_runtime.cli.terminal import notice, write_generated
from kilnlm_runtime.cli.text_input import STDIN, read_lines
from kilnlm_runtime.errors import ContextFullError, PromptError

if TYPE_CHECKING:
    from kilnlm_runtime.model import Model

_HELP = (
    "Ctrl-C stops an answer. /reset starts again, and /exit or Ctrl-D leaves. End a line with \\ to go on."
)


def chat(
    command: typer.Context,
    source: shared.Source,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    max_tokens: Annotated[int | None, typer.Option("--max-tokens", "-n", help="For each answer.")] = None,
    stop: shared.Stop = None,
    temperature: shared.Temperature = 0.0,
    top_k: shared.TopK = 0,
    top_p: shared.TopP = 1.0,
    min_p: shared.MinP = 0.0,
    seed: shared.Seed = None,
    repetition_penalty: shared.RepetitionPenalty = 1.0,
    presence_penalty: shared.PresencePenalty = 0.0,
    frequency_penalty: shared.FrequencyPenalty = 0.0,
    chat_template: shared.Template = None,
    target: shared.Target = None,
    threads: shared.Threads = None,
) -> None:
    """Talk to a model. Each line of input is a turn."""
    options = shared.generation_options(locals())
    model = shared.load_model(shared.find_bundle(command, source, target), target, threads, chat_template)
    opening = [] if system is None else [{"role": "system", "content": system}]
    model.tokenizer.encode_chat([*opening, {"role": "user", "content": "Hello"}])  # fail before any typing
    interactive, messages = sys.stdin.isatty(), list(opening)
    for line in _typed_turns() if interactive else read_lines(STDIN):
        if line.strip() == "/exit":
            return
        if line.strip() == "/reset":
            messages = list(opening)
            notice("The conversation starts again.")
        elif line.strip():
            question = {"role": "user", "content": line.removesuffix("\n")}
            try:
                answer = _answer(model, [*messages, question], options)
            except PromptError as error:
                if not interactive:
                    raise
                advice = " Or type /reset to start again." if isinstance(error, ContextFullError) else ""
                notice(f"{error}{advice}", "red")
            else:
                messages += [question, {"role": "assistant", "content": answer}]


def _typed_turns() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (importing it gives `input` editing and history)
    notice(_HELP, "dim")
    lines: list[str] = []
    while True:
        prompt = ". " if lines else "> "
        try:
            if not sys.stdout.isatty():  # `input` would put its prompt among the answers
                print(prompt, end="", file=sys.stderr, flush=True)
            lines.append(input(prompt if sys.stdout.isatty() else ""))
        except KeyboardInterrupt:
            lines.clear()
            notice("\nType /exit to leave.", "dim")
            continue
        except EOFError:
            notice("")
            return
        if not lines[-1].endswith("\\"):
            yield "\n".join(line.removesuffix("\\") for line in lines)
            lines.clear()


def _answer(model: "Model", messages: list[dict[str, str]], options: dict[str, Any]) -> str:
    """Prints the answer as it comes. After Ctrl-C, the part that came so far is the answer."""
    pieces, result = [], None
    with contextlib.suppress(KeyboardInterrupt), model.stream_chat(messages, **options) as stream:
        for piece in stream:
            pieces.append(piece)
            write_generated(piece)
        result = stream.result
    write_generated("\n")
    if result is None:
        notice("Stopped.", "dim")
    else:
        if result.context_full:
            notice("The context is full, so the answer ends here. Type /reset to start again.", "yellow")
        shared.report_rates(result)
    return "".join(pieces)
