from kilnlm_runtime.cli.chat import chat
from kilnlm_runtime.cli.embed import embed
from kilnlm_runtime.cli.generate import generate
from kilnlm_runtime.cli.program import run
from kilnlm_runtime.cli.rerank import rerank
from kilnlm_runtime.cli.serve import serve

run("python -m kilnlm_runtime", "Generate text from a kilnlm bundle.", [generate, chat, embed, rerank, serve])
