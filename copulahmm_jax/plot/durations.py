"""The unit of a model's time, and the units in which its lengths and rates are easy to read."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from copulahmm_jax.model.hmm import HMM

_DAYS = {"hours": 1 / 24, "days": 1.0, "weeks": 7.0, "months": 365.25 / 12, "years": 365.25}
# A length is given in the largest of these units of which it is at least so many.
_LEAST = {"years": 1.5, "months": 3, "days": 1, "hours": 0}
_ROUND = {"months": (1, 2, 3, 6, 12), "days": (1, 2, 3, 7, 14, 30, 60), "hours": (1, 3, 6, 12)}


class Unit(NamedTuple):
    """A unit of time, or a count of visits."""

    name: str
    """In the plural."""
    size: float = 1.0
    """Its length, in the panel's time."""

    @staticmethod
    def named(names: Iterable[str]) -> "Unit":
        """Return the first unit that one of these names states, as "day" or "Time (years)" do."""
        for name in names:
            words = {f"{word.removesuffix('s')}s" for word in re.findall("[a-z]+", name.lower())}
            if len(stated := words & {*_DAYS}) == 1:
                return Unit(stated.pop())
        return UNKNOWN

    @property
    def is_known(self) -> bool:
        """Whether it converts to other units."""
        return self.name in _DAYS

    @property
    def singular(self) -> str:
        return self.name.replace("s of", " of").removesuffix("s")

    def suited(self, length: float) -> "Unit":
        """Return the unit in which a length of the panel's time is a handy number."""
        if not self.is_known or not 0 < length < np.inf:
            return self
        in_days = _DAYS[self.name] / self.size
        name = next(n for n, least in _LEAST.items() if length * in_days >= least * _DAYS[n])
        return Unit(name, _DAYS[name] / in_days)

    def rounded(self, length: float) -> float:
        """Return a round length, such as 6 months or 5 years, that is no longer than this one."""
        unit = self.suited(length)
        count = length / unit.size * (1 + 1e-9)
        choices = 10 ** np.floor(np.log10(count)) * np.array([1, 2, 3, 5])
        choices = np.array(_ROUND.get(unit.name, choices) if count >= 1 else choices)
        return unit.size * float(choices[choices <= count].max())

    def counted(self, length: float) -> str:
        """Return a round length in words."""
        unit = self.suited(length)
        count = f"{length / unit.size:,.6g}"
        return "1 year" if (count, unit.name) == ("12", "months") else unit.after(count)

    def after(self, count: str) -> str:
        """Return a number of these units in words."""
        return f"{count} {self.singular if count == '1' else self.name}"

    def for_rates(self, rates: ArrayLike) -> tuple[float, str]:
        """Return the factor that makes handy numbers of these rates, and what they then are per."""
        rates = np.ravel(rates)
        # A rate that has run to 0 or to infinity must not set the scale.
        if self.is_known:
            per_day = rates * self.size / _DAYS[self.name]
            rates = rates[(per_day > 1e-8) & (per_day < 1e3)]
        else:
            rates = rates[rates > 1e-4 * rates.max(initial=0)]
        usual = float(np.median(rates)) if rates.size else 1.0
        unit = self.suited(1 / usual)
        if unit.is_known:
            count = 10 ** max(int(np.ceil(-np.log10(usual * unit.size))), 2)
            return count * unit.size, f"per {count:,} person-{unit.name}"
        count = 10 ** int(np.ceil(-np.log10(usual))) if usual < 0.01 else 1
        return count, f"per {unit.after(f'{count:,}').removeprefix('1 ')}"


UNKNOWN, VISITS = Unit("units of time"), Unit("visits")


def unit_of(model: HMM, time_column: str | None, labels: Mapping[str, str] | None) -> Unit:
    """Return the unit of a model's time, as far as it or the names of its columns say."""
    if model.time_unit == "days":
        return Unit("days")
    columns = [column for column in (time_column, *model.clock) if column]
    return Unit.named(name for c in columns for name in ((labels or {}).get(c, c), c))
