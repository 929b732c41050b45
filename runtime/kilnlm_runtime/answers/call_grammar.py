"""Writes the Lark grammar of calls to some tools, in a model's format."""

import json

from kilnlm_runtime.answers.call_formats import ARGUMENTS_FIRST, CallFormat, Either, Pieces
from kilnlm_runtime.answers.lark import Rules
from kilnlm_runtime.answers.notations import JSON
from kilnlm_runtime.answers.shapes import InexactError, Shapes
from kilnlm_runtime.answers.tools import Tools, not_strict
from kilnlm_runtime.answers.value_grammar import ValueGrammar


def calls_grammar(tools: Tools, format: CallFormat, rules: Rules, gap: str) -> str:
    def spelled(pieces: Pieces) -> str:
        return " ".join(
            rules.literal(piece)
            if isinstance(piece, str)
            else rules.either(map(spelled, piece.choices))
            if isinstance(piece, Either)
            else f"/{piece.pattern}/"
            for piece in pieces
        )

    values, named, turned = ValueGrammar(rules, format.notation or JSON), [], []
    for name, schema in tools.callable.items():
        try:
            arguments = values.arguments(Shapes(schema, name in tools.strict, rules.budget))
        except InexactError as error:
            raise not_strict(name, f"{str(error)[:200]} cannot be enforced") from None
        named.append(f"{json.dumps(name)} {spelled(format.before_arguments)} {arguments}")
        turned.append(arguments + " " + json.dumps(f'{ARGUMENTS_FIRST[1]}{name}"'))
    orders = [f"{spelled(format.before_name)} {rules.either(named)}"]
    if format.either_order:
        orders.append(f"{json.dumps(ARGUMENTS_FIRST[0])} {rules.either(turned)}")
    calls = call = rules.either([f"{rules.either(orders)} {spelled(format.after_arguments)}"])
    if tools.parallel and format.separator is not None:
        between = spelled(format.separator)
        calls += f" ({between} {call})*" + (f" ({between})?" if between and not format.closing else "")
    return f"start: {gap} {spelled(format.opening)} {calls} {spelled(format.closing)}\n{rules}"
