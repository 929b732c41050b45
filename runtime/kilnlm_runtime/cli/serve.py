import ipaddress
from typing import Annotated

import typer

from kilnlm_runtime.abi import MAX_BATCH
from kilnlm_runtime.cli import generation as shared
from kilnlm_runtime.cli.terminal import notice
from kilnlm_runtime.errors import UsageError


def serve(
    command: typer.Context,
    source: shared.Source,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[str | None, typer.Option(envvar="KILNLM_API_KEY", help="Require this key.")] = None,
    slots: Annotated[int, typer.Option(min=1, max=MAX_BATCH, help="Requests that run at once.")] = MAX_BATCH,
    queue: Annotated[int, typer.Option(min=0, help="Requests that may wait for a slot.")] = 32,
    max_body: Annotated[int, typer.Option(min=1, help="The largest request, in bytes.")] = 1 << 21,
    chat_template: shared.Template = None,
    target: shared.Target = None,
    threads: shared.Threads = None,
) -> None:
    """Answer OpenAI's completion and chat requests over HTTP."""
    try:
        from kilnlm_runtime.server.process import Server, bind
    except ModuleNotFoundError as error:
        raise UsageError(f"The server needs {error.name}. Install kilnlm's extra `serve`.") from None
    if api_key is not None and not api_key.strip():
        raise UsageError("The API key is empty. Give a key, or leave --api-key out.")
    with bind(host, port) as listener:
        server = Server(
            shared.load_model(shared.find_bundle(command, source, target), target, threads, chat_template),
            slots,
            queue,
            max_body,
            api_key,
        )
        listener.listen()
        address, port = listener.getsockname()[:2]
        if api_key is None and not ipaddress.ip_address(address).is_loopback:
            notice("Anyone who can reach this address can use the model. Consider --api-key.", "yellow")
        notice(f"Listening on http://{f'[{address}]' if ':' in address else address}:{port}/v1")
        server.run([listener])
