"""Writing MLIR. What is fixed stands in template files, and what follows a model goes through `Body`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from string import Template


def fill(template: Path, /, **values: object) -> str:
    """The file's text, with each `${name}` replaced."""
    return Template(template.read_text("utf-8")).substitute(values)


@dataclass
class Body:
    """The text of one function. What `entry` holds is visible everywhere in it."""

    entry: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    depth: int = 1
    _constants: dict[str, str] = field(default_factory=dict)
    _names: int = 0

    def new_name(self) -> str:
        self._names += 1
        return f"%v{self._names}"

    def statement(self, text: str) -> None:
        self.lines.append("  " * self.depth + text)

    def define(self, operation: str) -> str:
        """The name of the operation's result."""
        return self.define_all(operation, 1)[0]

    def define_all(self, operation: str, results: int) -> list[str]:
        names = [self.new_name() for _ in range(results)]
        self.statement(f"{', '.join(names)} = {operation}")
        return names

    def define_at_entry(self, operation: str) -> str:
        self.entry.append(f"  {(name := self.new_name())} = {operation}")
        return name

    def constant(self, literal: object, type: object = "index") -> str:
        operation = f"arith.constant {literal} : {type}"
        if operation not in self._constants:
            self._constants[operation] = self.define_at_entry(operation)
        return self._constants[operation]

    def function(self, header: str) -> str:
        return "\n".join([f"{header} {{", *self.entry, *self.lines, "}"])

    def private_function(
        self, name: str, arguments: Mapping[str, object], results: Mapping[str, object]
    ) -> str:
        """Ends the body by returning `results`. Both map the names of values to their types."""
        declared = ", ".join(f"{argument}: {type}" for argument, type in arguments.items())
        types = ", ".join(map(str, results.values()))
        self.statement(f"util.return {', '.join(results)} : {types}")
        return self.function(f"util.func private @{name}({declared}) -> ({types})")
