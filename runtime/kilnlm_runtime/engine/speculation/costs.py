"""How long steps take on this machine, as measured while they run."""

from collections import Counter, defaultdict

_ROW_COST = 0.15  # of a plain step, until one is measured
_LOOPED_ROW_COST = 0.25  # the same with its drafting
_GUESS_WEIGHT = 0.1  # of that, where one measurement of one row has 1
_FADE = 0.98  # what each call leaves of the earlier ones' weights
_FIRST_CALLS = 3  # of plain steps, which may be slowed by starting up
_STALE_CALLS = 64  # with drafts, after which a plain step's time is in doubt


class StepCosts:
    """Batches of about the same size share their figures. A `looped` step is a round of `speculate`."""

    def __init__(self) -> None:
        self._plain: dict[int, float] = {}
        self._plain_calls, self._drafted_since = Counter[int](), Counter[int]()
        # By the count of drafted rows: the cost of each in plain steps, and the weight of that figure.
        self._row_costs: dict[tuple[int, bool], dict[int, tuple[float, float]]] = defaultdict(dict)

    def plain(self, jobs: int) -> float | None:
        """Seconds for a step with no drafts."""
        return self._plain.get(jobs.bit_length())

    def is_in_doubt(self, jobs: int) -> bool:
        """Whether `plain` should be measured again."""
        size = jobs.bit_length()
        return self._plain_calls[size] < _FIRST_CALLS or self._drafted_since[size] >= _STALE_CALLS

    def ratio(self, jobs: int, drafted: int, looped: bool = False) -> float:
        """The time for a step with so many drafted rows, in plain steps. The nearer sizes count for more."""
        guess = _LOOPED_ROW_COST if looped else _ROW_COST / (1 + _ROW_COST * (jobs - 1))
        total, weights = _GUESS_WEIGHT * guess, _GUESS_WEIGHT
        for rows, (cost, weight) in self._row_costs[jobs.bit_length(), looped].items():
            weight /= 1 + abs(rows - drafted) ** 2
            total, weights = total + weight * cost, weights + weight
        return 1 + drafted * total / weights

    def record(self, jobs: int, drafted: int, seconds: float, looped: bool = False) -> None:
        plain, size = self.plain(jobs), jobs.bit_length()
        for known in (self._row_costs[size, False], self._row_costs[size, True]):
            for rows, (cost, weight) in known.items():  # so that a slow step cannot rule drafts out for ever
                known[rows] = cost, weight * _FADE
        if not drafted:
            update = min if self._plain_calls[size] < _FIRST_CALLS else _moved
            self._plain[size] = update(plain or seconds, seconds)
            self._plain_calls[size] += 1
            self._drafted_since[size] = 0
        elif plain:
            known, measured = self._row_costs[size, looped], min(max(seconds / plain - 1, 0) / drafted, 1)
            cost, weight = known.get(drafted, (measured, 0))
            known[drafted] = (weight * cost + drafted * measured) / (weight + drafted), weight + drafted
            self._drafted_since[size] += 1


def _moved(estimate: float, measured: float) -> float:
    """Other programs only ever slow a step, so it falls quickly and rises slowly."""
    return estimate + (0.5 if measured < estimate else 0.2) * (min(measured, 2 * estimate) - estimate)
