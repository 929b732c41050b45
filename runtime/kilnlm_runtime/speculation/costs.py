"""How long steps take on this machine, as measured while they run."""

from collections import defaultdict

_ROW_COST = 0.15  # of a plain step, until one is measured


class StepCosts:
    """Batches of about the same size share their figures."""

    def __init__(self) -> None:
        self._plain: dict[int, float] = {}
        self._ratios: dict[int, dict[int, float]] = defaultdict(dict)  # by the count of drafted rows

    def plain(self, jobs: int) -> float | None:
        """Seconds for a step with no drafts."""
        return self._plain.get(jobs.bit_length())

    def ratio(self, jobs: int, drafted: int) -> float:
        """The time for a step with so many drafted rows, in plain steps."""
        known = self._ratios[jobs.bit_length()]
        if not known:
            return 1 + drafted * _ROW_COST / (1 + _ROW_COST * (jobs - 1))
        nearest = min(known, key=lambda rows: abs(rows - drafted))
        return 1 + (known[nearest] - 1) * drafted / nearest

    def record(self, jobs: int, drafted: int, seconds: float) -> None:
        """Other programs only ever slow a step, so estimates fall quickly and rise slowly."""
        plain = self.plain(jobs)
        if not drafted:
            self._plain[jobs.bit_length()] = seconds if plain is None else _moved(plain, seconds)
        elif plain:
            known, measured = self._ratios[jobs.bit_length()], max(seconds / plain, 1)
            known[drafted] = (
                _moved(known[drafted], measured) if drafted in known else min(measured, 1 + drafted)
            )
            for rows in known.keys() - {drafted}:  # a slow outlier must not rule its size out for ever
                known[rows] -= 0.002 * (known[rows] - 1)


def _moved(estimate: float, measured: float) -> float:
    return estimate + (0.5 if measured < estimate else 0.2) * (min(measured, 2 * estimate) - estimate)
