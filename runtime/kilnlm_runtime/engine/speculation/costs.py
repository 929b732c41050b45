"""How long steps take on this machine, as measured while they run."""

from collections import defaultdict

_ROW_COST = 0.15  # of a plain step, until one is measured
_GUESS_WEIGHT = 0.1  # of that, where one measurement of one row has 1
_FADE = 0.98  # what each call leaves of the earlier ones' weights


class StepCosts:
    """Batches of about the same size share their figures."""

    def __init__(self) -> None:
        self._plain: dict[int, float] = {}
        # By the count of drafted rows: the cost of each in plain steps, and the weight of that figure.
        self._row_costs: dict[int, dict[int, tuple[float, float]]] = defaultdict(dict)

    def plain(self, jobs: int) -> float | None:
        """Seconds for a step with no drafts."""
        return self._plain.get(jobs.bit_length())

    def ratio(self, jobs: int, drafted: int) -> float:
        """The time for a step with so many drafted rows, in plain steps. The nearer sizes count for more."""
        total, weights = _GUESS_WEIGHT * _ROW_COST / (1 + _ROW_COST * (jobs - 1)), _GUESS_WEIGHT
        for rows, (cost, weight) in self._row_costs[jobs.bit_length()].items():
            weight /= 1 + abs(rows - drafted) ** 2
            total, weights = total + weight * cost, weights + weight
        return 1 + drafted * total / weights

    def record(self, jobs: int, drafted: int, seconds: float) -> None:
        plain, known = self.plain(jobs), self._row_costs[jobs.bit_length()]
        for rows, (cost, weight) in known.items():  # so that a slow step cannot rule drafts out for ever
            known[rows] = cost, weight * _FADE
        if not drafted:
            self._plain[jobs.bit_length()] = seconds if plain is None else _moved(plain, seconds)
        elif plain:
            measured = min(max(seconds / plain - 1, 0) / drafted, 1)
            cost, weight = known.get(drafted, (measured, 0))
            known[drafted] = (weight * cost + drafted * measured) / (weight + drafted), weight + drafted


def _moved(estimate: float, measured: float) -> float:
    """Other programs only ever slow a step, so it falls quickly and rises slowly."""
    return estimate + (0.5 if measured < estimate else 0.2) * (min(measured, 2 * estimate) - estimate)
