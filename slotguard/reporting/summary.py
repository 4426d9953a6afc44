"""Aggregates `finished` records. Memory use is independent of the record count."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from slotguard.model.records import ClosingRecord
from slotguard.model.resources import Outcome, ResourceSpecs, select_requested_sizes
from slotguard.model.status import ReportRow, UsageSummary
from slotguard.model.units import escape_name

# Quantiles are rounded up by at most 1%.
BUCKETS_PER_DOUBLING = 70
# Submitters choose the names of groups and batches. Further names share a row.
MAX_ROW_COUNT, OTHER_NAME, UNSET_NAME = 1000, "(other)", "(none)"
STOPPING_OUTCOMES = frozenset((Outcome.HOLD, Outcome.EVICT, Outcome.HELD_BY_HTCONDOR))


class Grouping(NamedTuple):
    plural: str  # the JSON key of the rows
    attribute: str | None  # of the job


GROUPINGS = {
    "owner": Grouping("owners", None),
    "group": Grouping("groups", "AcctGroup"),
    "batch": Grouping("batches", "JobBatchName"),
}


class LogHistogram:
    def __init__(self) -> None:
        self._bucket_counts: dict[int, int] = defaultdict(int)
        self._bucket_maxima: dict[int, float] = {}

    def add_value(self, amount: float | None) -> None:
        if amount is not None:
            bucket = int(math.log2(amount + 1) * BUCKETS_PER_DOUBLING)
            self._bucket_counts[bucket] += 1
            if amount >= self._bucket_maxima.get(bucket, 0):
                self._bucket_maxima[bucket] = amount

    def get_quantile(self, quantile: float) -> float | None:
        """Return an upper bound on the `quantile` (0 to 1) of the values, or None if empty."""
        remaining_count = quantile * sum(self._bucket_counts.values())
        for bucket in sorted(self._bucket_counts):
            remaining_count -= self._bucket_counts[bucket]
            if remaining_count <= 0:
                return self._bucket_maxima[bucket]
        return None


class UsageAccumulator:
    def __init__(self) -> None:
        self._requests, self._peaks = LogHistogram(), LogHistogram()
        self._min_stopped_peak = math.inf
        self._request_total = self._unused_total = 0.0
        self._compared_count = 0

    def add_run(self, request: float | None, peak: float | None, was_stopped: bool) -> None:
        self._requests.add_value(request)
        self._peaks.add_value(peak)
        if was_stopped:
            self._min_stopped_peak = min(self._min_stopped_peak, peak or 0)
        elif request and peak is not None:
            self._compared_count += 1
            self._request_total += request
            self._unused_total += request - peak if peak < request else 0

    def build_summary(self) -> UsageSummary:
        fits_95, count = self._peaks.get_quantile(0.95), self._compared_count
        return UsageSummary(
            requested=self._requests.get_quantile(0.5),
            used=self._peaks.get_quantile(0.5),
            fits_95=fits_95,
            is_lower_bound=fits_95 is not None and self._min_stopped_peak <= fits_95,
            unused=round(self._unused_total / count) if count else None,
            unused_ratio=round(self._unused_total / self._request_total, 3) if count else None,
        )


class RowAccumulator:
    def __init__(self, resources: Iterable[str]) -> None:
        self._run_count = self._stopped_count = self._would_stop_count = 0
        self._would_stop_counts: Counter[str] = Counter()
        self._cpu_seconds = self._core_seconds = 0.0
        self._usages = {key: UsageAccumulator() for key in resources}

    def add_record(self, record: ClosingRecord, would_stop_keys: list[str] | None) -> None:
        """Without `would_stop_keys`, they are those whose violations were only logged."""
        requests, peaks, exceeded = record["requested"], record["peaks"], record["exceeded"]
        was_stopped = not STOPPING_OUTCOMES.isdisjoint(exceeded.values())
        if would_stop_keys is None and exceeded and not was_stopped:
            would_stop_keys = [key for key in exceeded if exceeded[key] == Outcome.LOG]
        self._run_count += 1
        self._stopped_count += was_stopped
        if would_stop_keys:
            self._would_stop_count += 1
            self._would_stop_counts.update(would_stop_keys)
        if "cpu_time" in peaks and "wall_time" in peaks:
            self._cpu_seconds += peaks["cpu_time"]
            self._core_seconds += peaks["wall_time"] * requests.get("cpu", 1)
        for key, usage in self._usages.items():
            usage.add_run(requests.get(key), peaks.get(key), was_stopped)

    def build_row(self, name: str) -> ReportRow:
        return ReportRow(
            name,
            self._run_count,
            self._stopped_count,
            self._would_stop_count,
            dict(self._would_stop_counts),
            round(self._cpu_seconds / self._core_seconds, 3) if self._core_seconds else None,
            {key: usage.build_summary() for key, usage in self._usages.items()},
        )


def summarize_records(
    records: Iterable[ClosingRecord],
    specs: ResourceSpecs,
    grouping: str = "owner",
    find_violations: Callable[[ClosingRecord], list[str]] | None = None,
) -> list[ReportRow]:
    attribute = GROUPINGS[grouping].attribute and f"TARGET.{GROUPINGS[grouping].attribute}"
    rows = defaultdict[str, RowAccumulator](lambda: RowAccumulator(select_requested_sizes(specs)))
    for record in records:
        name = record["owner"]
        if attribute:
            name = escape_name(str(record.get("attributes", {}).get(attribute, ""))) or UNSET_NAME
            name = name if name in rows or len(rows) < MAX_ROW_COUNT else OTHER_NAME
        rows[name].add_record(record, find_violations(record) if find_violations else None)
    return [rows[name].build_row(name) for name in sorted(rows)]
