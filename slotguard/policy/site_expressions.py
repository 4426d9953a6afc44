"""Evaluate a site's expression so that an invalid job attribute counts as unset."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import combinations, islice

import classad2

from slotguard.policy.expressions import Ads, Evaluation, EvaluationError

# The schedd sets these, so they are never the invalid attribute.
PROTECTED_ATTRIBUTES = frozenset(("owner", "user", "osuser", "clusterid", "procid"))
# Enough for every subset of 5 job attributes. After that many, all of them are unset.
MAX_RETRY_COUNT = 32
NUMBER = re.compile(r"\s*[+-]?\d{1,18}(\.\d*)?\s*", re.ASCII)


@dataclass(frozen=True, slots=True)
class Result[T]:
    value: T | None  # `None` if `is_valid` is false
    is_valid: bool
    reads: dict[str, str]
    unresolved: tuple[str, ...]
    problem: str | None = None


def parse_number(value: object) -> object:
    """Return the number in a string such as "3600", and any other `value` unchanged."""
    if isinstance(value, str) and (match := NUMBER.fullmatch(value)):
        return float(value) if match[1] else int(value)
    return value


class SiteEvaluator:
    """Evaluates expressions against one pair of ads."""

    def __init__(self, ads: Ads) -> None:
        self.ads = ads
        self._job_values: dict[str, object] = {}

    def evaluate[T](
        self,
        text: str,
        convert: Callable[[object], T],
        extra_attributes: dict[str, str] | None = None,
    ) -> Result[T]:
        """Return `convert` of the value of `text`. `convert` may raise `EvaluationError`.

        A failed evaluation is retried with numeric strings read as numbers, and then with job
        attributes unset, fewest first.
        """
        evaluation = Evaluation(text, self.ads, extra_attributes)
        references = (evaluation.reads, tuple(evaluation.unresolved))
        try:
            return Result(convert(evaluation.get_value()), True, *references)
        except EvaluationError as error:
            cause = str(error)
        values = self._get_job_values(text, extra_attributes)
        for job in self._generate_job_variants(values):
            try:
                retry = Evaluation(
                    text, Ads(self.ads.slot, classad2.ClassAd(job)), extra_attributes
                )
                value = convert(retry.get_value())
            except EvaluationError:
                continue
            unset = ", ".join(name for name in values if name not in job)
            problem = f"{cause}, so job attribute {unset} counts as unset" if unset else None
            return Result(value, True, *references, problem)
        return Result(None, False, *references, f"{cause}, so the default applies")

    def _get_job_values(
        self, text: str, extra_attributes: dict[str, str] | None
    ) -> dict[str, object]:
        """Return the value of each job attribute that `text` references, or `None`."""
        names = Evaluation(
            text, Ads(self.ads.slot, classad2.ClassAd()), extra_attributes
        ).missing_job_names
        values = {}
        for name in filter(self.ads.job.__contains__, names):
            if name.lower() not in self._job_values:
                self._job_values[name.lower()] = self.ads.evaluate(f"TARGET.{name}")
            values[name] = self._job_values[name.lower()]
        return values

    @staticmethod
    def _generate_job_variants(values: dict[str, object]) -> Iterator[dict[str, object]]:
        valid = {name: v for name, v in values.items() if isinstance(v, str | int | float)}
        # Last reference first: a condition precedes the operand that it selects, and unsetting
        # the condition's attribute would also avoid the failure.
        names = [name for name in reversed(valid) if name.lower() not in PROTECTED_ATTRIBUTES]
        converted = valid | {name: parse_number(valid[name]) for name in names}
        subsets = (subset for size in range(len(names)) for subset in combinations(names, size))
        for unset in (*islice(subsets, MAX_RETRY_COUNT), names):
            for job in (valid, converted) if converted != valid else (valid,):
                yield {name: value for name, value in job.items() if name not in unset}
