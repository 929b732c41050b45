"""Coding agents from their makers' npm packages, set to call one server and nothing else.

Run as a program, this installs them.
"""

import json
import os
import select
import socket
import subprocess

import platformdirs
from filelock import FileLock

from tests.support.needs import require, require_program

PACKAGES = {"codex": "@openai/codex@0.177.4", "opencode": "opencode-ai@1.19.5"}
_CODEX_CONFIG = """
model = "local"
model_provider = "kilnlm"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features = {{ plugins = false, apps = false }}  # these sync with their catalogues
model_providers.kilnlm = {{ name = "kilnlm", base_url = "{url}" }}
"""


def codex(url, prompt, project, home):
    (home / ".codex").mkdir(exist_ok=True)
    (home / ".codex" / "config.toml").write_text(_CODEX_CONFIG.format(url=url))
    return _run("codex", ["exec", prompt], project, home, {})


def opencode(url, prompt, project, home, sdk="openai-compatible"):
    provider = {
        "npm": f"@ai-sdk/{sdk}",
        "options": {"baseURL": url, "apiKey": "unused"},
        "models": {"local": {}},
    }
    config = {"provider": {"kilnlm": provider}, "model": "kilnlm/local", "share": "disabled"}
    off = ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS")
    settings = {f"OPENCODE_DISABLE_{name}": "true" for name in off}
    settings |= {"OPENCODE_CONFIG_CONTENT": json.dumps(config), "npm_config_offline": "true"}
    return _run("opencode", ["run", prompt], project, home, settings)


def _run(name, arguments, project, home, settings):
    """Returns what it printed. A call to any other host would go to a proxy here, and fail the test."""
    command = [_installed(name), *arguments]
    (home / "tmp").mkdir(exist_ok=True)
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        proxies = {"http_proxy": address, "https_proxy": address, "no_proxy": "127.0.0.1"}
        env = {"PATH": os.environ["PATH"], "HOME": str(home), "TMPDIR": str(home / "tmp"), **settings}
        env |= proxies | {key.upper(): value for key, value in proxies.items()}
        run = subprocess.run(
            command, cwd=project, env=env, input="", capture_output=True, text=True, timeout=180
        )
        assert not select.select([proxy], [], [], 0)[0], proxy.accept()[0].recv(200)
    assert run.returncode == 0, run.stderr
    return run.stdout


def _installed(name):
    npm, cache = require_program("npm"), platformdirs.user_cache_path("kilnlm-tests", ensure_exists=True)
    folder = cache / f"{name}-{PACKAGES[name].rpartition('@')[2]}"
    with FileLock(cache / "npm.lock"):
        if not (folder / "complete").exists():
            options = ["--no-audit", "--no-fund", "--no-update-notifier", "--prefix", folder]
            run = subprocess.run([npm, "install", *options, PACKAGES[name]], capture_output=True, text=True)
            require(
                run.returncode == 0, f"{PACKAGES[name]}, which npm could not install: {run.stderr[-300:]}"
            )
            (folder / "complete").touch()
    return folder / "node_modules" / ".bin" / name


if __name__ == "__main__":
    print(*map(_installed, PACKAGES), sep="\n")
