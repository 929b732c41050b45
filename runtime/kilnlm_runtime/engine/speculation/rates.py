"""Averages that follow a changing text."""


class Rate:
    """A share of successes, or any other mean, which starts at a guess and forgets old trials."""

    def __init__(self, guess: "float | Rate") -> None:
        """A rate that is its guess learns all that it does."""
        self._guess, self._hits, self._trials = guess, 0.0, 0.0

    @property
    def value(self) -> float:
        guess = self._guess.value if isinstance(self._guess, Rate) else self._guess
        return (self._hits + 4 * guess) / (self._trials + 4)

    def fade(self) -> None:
        self.add(0, 0)

    def add(self, hits: float, trials: float = 1) -> None:
        kept = 0.98 ** max(trials, 1)
        self._hits, self._trials = kept * self._hits + hits, kept * self._trials + trials
        if isinstance(self._guess, Rate):
            self._guess.add(hits, trials)

    def judge(self, guessed: list[int], actual: list[int]) -> None:
        """Up to the first wrong token. With no guess it fades, so that what has failed is tried again."""
        if not guessed:
            self.fade()
        for ours, theirs in zip(guessed, actual, strict=False):
            self.add(ours == theirs)
            if ours != theirs:
                break
