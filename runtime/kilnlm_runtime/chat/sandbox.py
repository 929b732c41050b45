"""Jinja's sandbox, with a budget of time and memory."""

import functools
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, Sequence, Sized
from typing import Any

from jinja2 import Template, nodes, pass_context
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

MAX_CHARACTERS = 1 << 25  # in one value
MAX_CHARACTERS_MADE = 1 << 28  # in all of them
MAX_SECONDS = 10.0  # of the thread's own CPU time

# Filters and methods whose result can be as large as the product of their arguments.
_MULTIPLYING = frozenset(
    """% batch center expandtabs format format_map indent join ljust replace rjust round slice to_bytes tojson
    translate urlize wordwrap zfill""".split()  # noqa: SIM905
)
# Filters that never print what they are given. Templates call them on all the messages, for each message.
_PICKING = frozenset(
    "count d default first items last length list map reject rejectattr reverse select selectattr".split()  # noqa: SIM905
)
_WIDE_FIELD = re.compile(r"[%:.][^\s%:.]{0,4}\d{7}")


class _Budget(threading.local):
    def __init__(self) -> None:
        self.renew(lambda: None)

    def renew(self, check: Callable[[], None]) -> None:
        self._check, self._deadline = check, time.thread_time() + MAX_SECONDS
        self._steps = self._made = 0

    def step(self) -> None:
        self._steps += 1
        if self._steps % 64 == 0:
            self._check()
            if time.thread_time() > self._deadline:
                raise SecurityError("it runs for too long")

    def made(self, value: Any) -> Any:
        self.step()
        if isinstance(value, str | bytes | list | tuple):
            size = len(value) * (1 if isinstance(value, str | bytes) else 8)
            self._made += size
            if size > MAX_CHARACTERS or self._made > MAX_CHARACTERS_MADE:
                raise SecurityError("it makes too much text")
        return value

    def weigh(self, value: Any) -> int:
        """About how long `value` prints. A small list can hold one long text many times over."""
        size, waiting = 0, [value]
        while waiting:
            self.step()
            item = waiting.pop()
            if isinstance(item, Namespace):
                item = item._Namespace__attrs
            size += 1 + (len(item) if isinstance(item, Sized) else 0)
            if size > MAX_CHARACTERS:
                raise SecurityError("it makes too much text")
            if isinstance(item, Mapping):
                waiting += [*item, *item.values()]
            elif isinstance(item, list | tuple | MappingView):
                waiting += item  # type: ignore[arg-type]
        return size

    def admit(self, name: str, subject: Any, arguments: Iterable[Any]) -> None:
        """Refuses an operation whose result may be too large, before it is made."""
        size = self.weigh(subject)
        factors = [abs(each) if isinstance(each, int) else self.weigh(each) for each in arguments]
        is_wide = name in ("%", "format", "format_map") and _WIDE_FIELD.search(str(subject))
        if is_wide or (name in _MULTIPLYING and size * max(factors, default=1) > MAX_CHARACTERS_MADE):
            raise SecurityError(f"the result of `{name}` is too large")


class _Metering(NodeTransformer):
    """Routes through the budget what Jinja has no hook for."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = _filtered(node.iter, "metered items")
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        return _filtered(nodes.List(node.nodes), "join")

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        self.generic_visit(node)
        return _filtered(node, "metered value") if isinstance(node.arg, nodes.Slice) else node

    def visit_TemplateData(self, node: nodes.TemplateData) -> nodes.Node:
        return nodes.Const(node.data)


def _filtered(node: Any, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def __init__(self, filters: Mapping[str, Callable[..., Any]], **options: Any) -> None:
        super().__init__(finalize=self._printed, optimized=False, **options)
        self.budget = _Budget()
        self.filters = {name: self._metered(name, each) for name, each in {**self.filters, **filters}.items()}
        self.filters |= {"metered items": self._items, "metered value": self.budget.made}
        del self.globals["lipsum"]

    def metered_template(self, tree: nodes.Template) -> Template:
        return self.from_string(_Metering().visit(tree).set_lineno(1).set_environment(self))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        subject = getattr(getattr(function, "__wrapped__", function), "__self__", None)
        if isinstance(subject, str | bytes | int) and function.__name__ in _MULTIPLYING:
            args = tuple(map(_listed, args))
            given = [value for name, value in kwargs.items() if name not in ("_loop_vars", "_block_vars")]
            self.budget.admit(function.__name__, subject, [*args, *given])
        return self.budget.made(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        too_large = False
        if operator == "%" and isinstance(left, str):
            self.budget.admit(operator, left, right if isinstance(right, tuple) else [right])
        elif operator == "**":
            too_large = abs(right) > 64 or abs(left) > 1 << 64
        elif operator == "*":
            too_large = any(
                len(a) * b > MAX_CHARACTERS if isinstance(a, Sequence) else abs(a) > 1 << 4096
                for a, b in ((left, right), (right, left))
            )
        if too_large:
            raise SecurityError(f"the result of `{operator}` is too large")
        return self.budget.made(super().call_binop(context, operator, left, right))

    def _metered(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        skipped = hasattr(function, "jinja_pass_arg")  # its first argument is then Jinja's own

        @functools.wraps(function)
        def metered(*args: Any, **kwargs: Any) -> Any:
            if name not in _PICKING:
                args = tuple(map(_listed, args))
                self.budget.admit(name, args[skipped], [*args[skipped + 1 :], *kwargs.values()])
            return self.budget.made(function(*args, **kwargs))

        return metered

    def _items(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self.budget.step()
            yield item

    @pass_context  # keeps Jinja from printing constants once, while it compiles
    def _printed(self, _: Context, value: Any) -> str:
        if not isinstance(value, str):
            self.budget.weigh(value)
        return self.budget.made(str(value))


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, Iterator) else value
