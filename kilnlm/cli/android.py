"""`kilnlm android`."""

from pathlib import Path
from typing import Annotated

import typer

from kilnlm_runtime.bundle.abi import MAX_THREADS
from kilnlm_runtime.cli.terminal import notice, write_generated
from kilnlm_runtime.errors import UsageError


def android(
    bundle: Annotated[Path, typer.Argument(help="A bundle with an Android target.")],
    prompt: Annotated[str | None, typer.Argument(metavar="[PROMPT]", help="The text to continue.")] = None,
    as_chat: Annotated[bool, typer.Option("--chat", help="Send the prompt as a user's message.")] = False,
    max_tokens: Annotated[
        int, typer.Option("--max-tokens", "-n", min=1, help="The most tokens to add.")
    ] = 64,
    serial: Annotated[str | None, typer.Option("--serial", "-s", help="Which of several devices.")] = None,
    target: Annotated[str | None, typer.Option(help="By default, the best that the phone can run.")] = None,
    threads: Annotated[
        int | None, typer.Option(min=1, max=MAX_THREADS, help="By default, one for each fast core.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Only write the phone's folder here. Needs no adb.")
    ] = None,
) -> None:
    """Push a bundle to a phone with adb, and continue a prompt there."""
    from kilnlm_exporter.cache import cache_folder
    from kilnlm_runtime.bundle.folder import Bundle
    from kilnlm_runtime.generation.options import Options
    from kilnlm_runtime.generation.prompts import JobMaker
    from kilnlm_runtime.tokenizer.tokenizer import Tokenizer
    from kilnlm_toolchain.android.adb import Phone
    from kilnlm_toolchain.android.cores import choose_cores
    from kilnlm_toolchain.android.folder import Folder, android_modules, best_target
    from kilnlm_toolchain.android.generation import check_memory, generate_on, needed_memory

    if (prompt is None) == (output is None):
        raise UsageError("Give either a PROMPT to run on a phone, or --output to write its folder.")
    opened, wheels = Bundle(bundle), cache_folder() / "wheels"
    modules = android_modules(opened, target)
    if output is not None:
        # A phone's modules come before an emulator's.
        Folder(opened, sorted(modules.values(), key=lambda module: module.architecture), wheels).write(output)
        notice(f"Wrote {output}")
        return

    assert prompt is not None
    maker = JobMaker(opened.manifest, Tokenizer.load(opened.path, opened.manifest.tokenizer))
    options = Options(max_tokens=min(max_tokens, opened.manifest.model.context), mode="kv")
    messages = [{"role": "user", "content": prompt}]
    job = maker.for_chat(messages, options, {}) if as_chat else maker.for_prompt(prompt, options)

    phone = Phone(serial)
    target = best_target(modules, phone)
    module, cores = modules[target], choose_cores(phone, threads)
    archive, positions = opened.manifest.files[module.archive].size, len(job.prompt) + job.remaining
    check_memory(phone, needed_memory(module.plan, archive, positions, len(cores)))
    notice(f"Running {target} on {phone.serial}, on cores {', '.join(map(str, cores))}")
    Folder(opened, [module], wheels).push(phone, notice)
    answer = generate_on(phone, module, job.prompt, job.remaining, cores)
    for token in answer.tokens:
        if not job.done:
            job.accept(token)
    result = job.result()
    write_generated(result.text + "\n")
    if result.context_full:
        notice("The context is full, so the text ends here. A larger --context at export gives room.")
    prefill = _rate(len(job.prompt), answer.prefill_seconds)
    decode = _rate(len(answer.tokens) - 1, answer.decode_seconds)
    notice(f"load: {answer.load_seconds:.2f} s; prefill: {prefill}; decode: {decode}", "dim")


def _rate(tokens: int, seconds: float) -> str:
    rate = f"{tokens / seconds:.1f} tokens/s" if tokens and seconds > 0 else "too short to time"
    return f"{tokens} tokens, {rate}"
