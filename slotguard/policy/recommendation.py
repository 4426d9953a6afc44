"""Find the request under which the site's policy would have allowed a job's usage."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from slotguard.model.resources import ResourceSpec
from slotguard.model.units import MIB
from slotguard.policy.expressions import Ads
from slotguard.policy.job_policy import evaluate_limit
from slotguard.policy.settings import Settings
from slotguard.policy.site_expressions import SiteEvaluator

# A job is stopped at its limit, so its usage says little about what it needs.
USAGE_MARGIN_FACTOR = 2
# The candidates grow geometrically, up to 12 times the usage.
CANDIDATE_COUNT, CANDIDATE_GROWTH_FACTOR = 12, 1.25


@dataclass(frozen=True)
class RequestRecommender:
    settings: Settings
    ads: Ads
    get_rounding: Callable[[str], str]  # MODIFY_REQUEST_EXPR_REQUEST*, by `ResourceSpec.request`

    def find_sufficient_request(self, spec: ResourceSpec, usage: float) -> float | None:
        """Return bytes, or `None` if the limit does not depend on the request."""
        assert spec.request, f"{spec.key} has no request"
        name, rounding = spec.request, self.get_rounding(spec.request) or "undefined"
        for step in range(CANDIDATE_COUNT):
            request = math.ceil(usage * CANDIDATE_GROWTH_FACTOR**step / MIB) * MIB // spec.scale
            ads = self.ads.copy_with_attributes({}, {f"Request{name}": request})
            rounded = Ads(ads.job, ads.slot).evaluate(rounding)
            request = max(request, rounded) if isinstance(rounded, int) else request
            ads = self.ads.copy_with_attributes({name: request}, {f"Request{name}": request})
            limit = evaluate_limit(spec, self.settings.limits.get(spec.key), SiteEvaluator(ads))
            if (limit.amount or math.inf) >= usage:
                return request * spec.scale
        return None

    def format_recommendation(self, spec: ResourceSpec, usage: float) -> str:
        command = f"request_{spec.request}".lower()
        find_request = partial(self.find_sufficient_request, spec)
        if not (request := find_request(USAGE_MARGIN_FACTOR * usage) or find_request(usage)):
            return f"The site sets this limit whatever {command} says."
        value = f"{math.ceil(request / MIB)}M"
        retry = f", or add retry_{command} = {value}" if self._can_retry(spec) else ""
        return (
            "That is only a lower bound on what the job needs."
            f" Set {command} = {value} or more in the submit file{retry}."
        )

    def _can_retry(self, spec: ResourceSpec) -> bool:
        """`condor_submit` implements the retry, and records its own version in the job ad."""
        text = str(self.ads.evaluate("TARGET.CondorVersion"))
        match = re.match(r"\$CondorVersion: (\d{1,3})\.(\d{1,3})\.", text)
        version = (int(match[1]), int(match[2])) if match else (0, 0)
        return bool(spec.retry_version and version >= spec.retry_version)
