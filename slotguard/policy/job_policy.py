"""One job's limits and actions, from the settings and its two ads."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import cast

from slotguard.model.resources import Action, Amounts, ResourceSpec
from slotguard.model.status import LimitExplanation
from slotguard.policy.expressions import Ads, EvaluationError
from slotguard.policy.settings import (
    Options,
    Settings,
    parse_action,
    parse_amount,
    parse_flag,
    parse_percent,
)
from slotguard.policy.site_expressions import SiteEvaluator

# The kernel's counters overflow not far above this. A larger amount is no limit.
MAX_LIMIT = 2**60


@dataclass(frozen=True, slots=True)
class EvaluatedLimit:
    amount: float | None  # `None` is no limit
    expression: str
    is_default: bool
    problem: str | None = None
    reads: dict[str, str] = field(default_factory=dict)
    unresolved: tuple[str, ...] = ()


NO_LIMIT = EvaluatedLimit(None, "undefined", is_default=True)


def evaluate_limit(
    spec: ResourceSpec, site_expression: str | None, evaluator: SiteEvaluator
) -> EvaluatedLimit:
    """Return the limit that `site_expression` gives, or the default if it is `None` or fails."""
    text = site_expression or (
        spec.default(evaluator.ads) if callable(spec.default) else spec.default
    )
    if not text:
        return NO_LIMIT

    def convert(value: object) -> float | None:
        amount = parse_amount(value, spec)
        if amount is None and "undefined" not in text.lower():
            raise EvaluationError("the expression reads an attribute that is missing")
        return None if amount is None or amount * spec.scale >= MAX_LIMIT else amount * spec.scale

    result = evaluator.evaluate(text, convert)
    problem = result.problem and f"{spec.setting} = {text}: {result.problem}"
    if not result.is_valid and site_expression:
        default = evaluate_limit(spec, None, evaluator)
        reads = result.reads | default.reads
        return replace(default, problem=problem, reads=reads, unresolved=result.unresolved)
    if not result.is_valid:
        problem = f"the default {text} is not a positive number, so there is no limit"
    is_default = not site_expression
    return EvaluatedLimit(result.value, text, is_default, problem, result.reads, result.unresolved)


class JobPolicy:
    def __init__(self, settings: Settings, ads: Ads) -> None:
        self._specs = specs = settings.specs
        evaluator = SiteEvaluator(ads)
        self.limits = {
            key: evaluate_limit(spec, settings.limits.get(key), evaluator)
            for key, spec in specs.items()
        }
        self.problems = [
            f"has an invalid {key} limit: {limit.problem}"
            for key, limit in self.limits.items()
            if limit.problem
        ]
        cores = ads.evaluate("int(MY.Cpus)")
        self.cores = cores if isinstance(cores, int) else None
        self.is_vm_job = ads.is_vm_job
        if self.is_vm_job:
            keys = ", ".join(key for key, spec in specs.items() if not spec.requires_cgroup)
            self.problems.append(
                "runs in a virtual machine, whose processes are not the starter's: it cannot be"
                f" frozen, and has limits only on {keys}"
            )

        def evaluate_option[T](name: str, key: str, convert: Callable[[object], T]) -> T:
            default = getattr(Options, name)
            if (text := getattr(settings.options, name)) != default:
                keywords = {action.value: action.value for action in Action}
                result = evaluator.evaluate(text, convert, {"SlotguardResource": key} | keywords)
                problem = f"has an invalid SLOTGUARD_{name.upper()} = {text}: {result.problem}"
                if result.problem and problem not in self.problems:
                    self.problems.append(problem)
                if result.is_valid:
                    return cast(T, result.value)
            return convert(default and float(default))

        self.actions = {
            key: evaluate_option("action", spec.parent or key, parse_action)
            for key, spec in specs.items()
        }
        self.bursts = {
            key
            for key, spec in specs.items()
            if spec.can_burst and evaluate_option("burst", key, parse_flag)
        }
        self.warning_percents = {
            key: evaluate_option("warning_percent", key, parse_percent)
            for key, spec in specs.items()
            if spec.subcode and spec.has_warning
        }

    def get_amounts(self, inherited: Amounts | None = None) -> Amounts:
        """`inherited` has the limits that HTCondor put on its own cgroup, with infinity for none.
        They are the site's choice, so they replace the defaults."""
        amounts: Amounts = {}
        for key, spec in self._specs.items():
            amount = self.limits[key].amount
            if self.limits[key].is_default:
                amount = (inherited or {}).get(key, amount)
                if spec.parent and spec.parent not in amounts:
                    continue
            is_possible = not (spec.requires_cgroup and self.is_vm_job)
            if amount is not None and amount < MAX_LIMIT and is_possible:
                amounts[key] = amount
        return amounts

    def explain_limits(
        self, origins: Mapping[str, str], inherited: Amounts | None = None
    ) -> dict[str, LimitExplanation]:
        """`origins` has the file and line of each setting."""
        amounts, explanations = self.get_amounts(inherited), {}
        for key, limit in self.limits.items():
            spec = self._specs[key]
            is_inherited = key in (inherited or {}) and amounts.get(key) != limit.amount
            default = "HTCondor's own cgroup limit" if is_inherited else "default"
            explanations[key] = LimitExplanation(
                limit=spec.round_amount(amounts[key]) if key in amounts else None,
                setting=spec.setting,
                expression=limit.expression,
                origin=default if limit.is_default else origins.get(spec.setting, "unknown"),
                reads=limit.reads,
                action=self.actions[key],
                may_burst=key in self.bursts,
                problem=limit.problem,
                unresolved=list(limit.unresolved),
            )
        return explanations
