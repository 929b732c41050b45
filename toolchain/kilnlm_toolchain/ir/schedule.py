"""Schedules: rules that override a backend's choice of kernel and tile sizes, by shape."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal, TypeVar

import gguf
import msgspec

from kilnlm_runtime import devices
from kilnlm_runtime.bundle.versions import Versioned
from kilnlm_runtime.errors import ScheduleError
from kilnlm_toolchain.ir.step import Op, linears

FORMAT = Versioned[dict]("format", error=ScheduleError, remedy="write a new schedule with `kilnlm tune`")
FORMAT_VERSION = FORMAT.version
MAX_FILE_BYTES = 1 << 20

FEW_ROWS = 8  # kernels differ for one row, for up to so many, and for more
Rows = Literal["1", "2-8", "9+"]
ROWS: tuple[Rows, ...] = ("1", "2-8", "9+")
Overrides = dict[str, int | str]
Knobs = TypeVar("Knobs", bound=msgspec.Struct)
Size = Annotated[int, msgspec.Meta(gt=0)]


class Shape(msgspec.Struct, frozen=True):
    """A fused projection. `n` counts the rows of all its matrices; `format` is the first one's type."""

    m: Rows
    n: int
    k: int
    format: str

    def __str__(self) -> str:
        return f"m={self.m} n={self.n} k={self.k} {self.format}"


def shape_of(op: Op, m: Rows) -> Shape:
    matrices = [linear.matrix for linear in linears(op)]
    return Shape(m, sum(matrix.rows for matrix in matrices), matrices[0].columns, matrices[0].type)


def rows_class(rows: int) -> Rows:
    return "1" if rows == 1 else "2-8" if rows <= FEW_ROWS else "9+"


class Rule(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    """Settings for the shapes that match. An absent field matches all."""

    m: Rows | None = None
    n: Size | None = None
    k: Size | None = None
    format: str | None = None
    use: Overrides

    def __post_init__(self) -> None:
        if self.format not in (None, *gguf.GGMLQuantizationType.__members__):
            raise ValueError(f"{self.format!r} is no tensor type, as Q8_0 and BF16 are")

    def matches(self, shape: Shape) -> bool:
        return all(getattr(self, field) in (None, getattr(shape, field)) for field in shape.__struct_fields__)


Schedule = Mapping[str, tuple[Rule, ...]]  # by device. A later rule overrides an earlier one.
EMPTY: Schedule = {}
_File = msgspec.defstruct(
    "File",
    [("format_version", int), *((device, tuple[Rule, ...], ()) for device in devices.NAMES)],
    forbid_unknown_fields=True,
    omit_defaults=True,  # an earlier release would refuse a device that it does not know
)


def resolve(rules: tuple[Rule, ...], shape: Shape, default: Knobs) -> Knobs:
    """The default with the matching rules applied. Every rule is validated, whether it matches or not."""
    chosen = default
    for number, rule in enumerate(rules, 1):
        try:
            changed = msgspec.convert(msgspec.structs.asdict(chosen) | rule.use, type(default))
        except msgspec.ValidationError as error:
            raise ScheduleError(
                f"Rule {number} of the schedule is invalid: {error}. "
                f"Its settings are {', '.join(default.__struct_fields__)}."
            ) from None
        if rule.matches(shape):
            chosen = changed
    return chosen


def read_schedule(path: Path) -> Schedule:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ScheduleError(f"Cannot read the schedule {path}: {error.strerror}. Check the path.") from None
    remedy = "Correct it, or write a new one with `kilnlm tune`."
    if len(data) > MAX_FILE_BYTES:
        raise ScheduleError(f"{path} is over 1 MiB, too large for a schedule. {remedy}")
    try:
        # Unlike msgspec, json takes the BOMs and UTF-16 that editors on Windows write.
        document = json.loads(data, object_pairs_hook=_unique_keys)
        return decode_schedule(document, path)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise ScheduleError(f"{path} is not a valid schedule: {error}. {remedy}") from None


def decode_schedule(document: object, where: object) -> Schedule:
    if isinstance(document, dict) and isinstance(version := document.get("format_version"), int):
        document = FORMAT.upgrade(document, version, where) | {"format_version": FORMAT_VERSION}
    file = msgspec.convert(document, _File)
    return {device: getattr(file, device) for device in devices.NAMES}


def schedule_document(schedule: Schedule) -> dict[str, object]:
    return msgspec.to_builtins(_File(FORMAT_VERSION, **schedule))


def _unique_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    keys = [key for key, _ in pairs]
    if len(set(keys)) < len(keys):
        raise ValueError(f"an object repeats a key, among {sorted(set(keys))}")
    return dict(pairs)


def encode_schedule(schedule: Schedule) -> bytes:
    return msgspec.json.format(msgspec.json.encode(schedule_document(schedule))) + b"\n"
