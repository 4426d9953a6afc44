"""Decide which past jobs a candidate policy would have stopped, from their closing records."""

import math
from collections.abc import Collection
from functools import lru_cache
from typing import Any

import classad2

from slotguard import SlotguardError
from slotguard.model.records import ClosingRecord
from slotguard.model.resources import Action, Outcome, ResourceSpec
from slotguard.policy.expressions import EMPTY_ADS, TOKEN, Ads, Evaluation
from slotguard.policy.job_policy import evaluate_limit
from slotguard.policy.settings import OPTION_NAMES, Settings, parse_action
from slotguard.policy.site_expressions import SiteEvaluator

MAX_CACHED_RESULTS = 4096

type Values = tuple[object, ...]


class RecordExpression:
    """A site's expression, with the attributes that it reads taken from records."""

    def __init__(self, text: str, settings: Settings, extra_attributes: dict[str, str]) -> None:
        self.text, self._extra_attributes = text, extra_attributes
        references = Evaluation(text, EMPTY_ADS, extra_attributes).unresolved
        self.names = list(dict.fromkeys(name.lower().rpartition(".")[2] for name in references))
        self.found_names: set[str] = set()
        self._requests = {
            f"request{spec.request}".lower(): spec
            for spec in settings.specs.values()
            if spec.request
        }
        self._slot_requests = {name[7:]: spec for name, spec in self._requests.items()}
        self._scoped_names: dict[str, str] = {}

    def read_values(self, record: ClosingRecord) -> Values:
        attributes = record.get("attributes") or {}
        return tuple([self._read_value(name, record, attributes) for name in self.names])

    def _read_value(self, name: str, record: ClosingRecord, attributes: dict[str, Any]) -> object:
        if (scoped_name := self._scoped_names.get(name)) not in attributes:
            matches = (key for key in attributes if key.partition(".")[2].lower() == name)
            scoped_name = None if name in self._requests else next(matches, None)
        value: object = None
        if scoped_name:
            self._scoped_names[name], value = scoped_name, attributes[scoped_name]
        # A record of format 1 has no slot size, and the request is close to it.
        elif spec := self._requests.get(name) or self._slot_requests.get(name):
            amount = record["requested"].get(spec.key)
            value = amount and round(amount / spec.scale)
        elif name == "owner":
            value = record["owner"]
        if value is not None:
            self.found_names.add(name)
        return value

    def build_ads(self, values: Values) -> Ads:
        slot: dict[str, object] = {}
        job: dict[str, object] = {}
        for name, value in zip(self.names, values, strict=True):
            if value is not None:
                is_slots = (
                    name in self._slot_requests or self._scoped_names.get(name, "")[:1] == "M"
                )
                (slot if is_slots else job)[name] = value
        return Ads(classad2.ClassAd(slot), classad2.ClassAd(job))


class LimitReplay:
    def __init__(self, spec: ResourceSpec, text: str, settings: Settings) -> None:
        self._spec, self.expression = spec, RecordExpression(text, settings, {})
        self._tree = classad2.ExprTree(TOKEN.sub(lambda token: token["name"] or token[0], text))
        self._ad = classad2.ClassAd()  # reused, with the attributes of both ads
        self._get_limit = lru_cache(MAX_CACHED_RESULTS)(self._evaluate_limit)

    def is_exceeded(self, record: ClosingRecord) -> bool:
        limit = self._get_limit(self.expression.read_values(record))
        return record["peaks"].get(self._spec.key, 0) > limit

    def _evaluate_limit(self, values: Values) -> float:
        """Recorded values are literals, so only a failure needs the daemon's slower evaluation."""
        for name, value in zip(self.expression.names, values, strict=True):
            self._ad[name] = classad2.Value.Undefined if value is None else value
        amount = self._tree.eval(self._ad)
        if type(amount) in (int, float) and amount > 0:
            return float(amount * self._spec.scale)
        evaluator = SiteEvaluator(self.expression.build_ads(values))
        return evaluate_limit(self._spec, self.expression.text, evaluator).amount or math.inf


class PolicyReplay:
    """Evaluates the settings in `changed_names`. Other limits count as the records have them."""

    def __init__(self, settings: Settings, changed_names: Collection[str]) -> None:
        specs = {spec.setting: spec for spec in settings.specs.values() if spec.subcode}
        if others := sorted({*changed_names} - {*specs, OPTION_NAMES["action"]}):
            raise SlotguardError(
                f"{', '.join(others)} cannot be replayed: only the action and a limit at which a"
                " job is held can"
            )
        self._limits = {
            spec.key: LimitReplay(spec, settings.limits.get(spec.key, "undefined"), settings)
            for name, spec in specs.items()
            if name in changed_names
        }
        keywords = {action.value: action.value for action in Action}
        self._keywords = keywords | {"SlotguardResource": ""}
        text = OPTION_NAMES["action"] in changed_names and settings.options.action
        self._action = RecordExpression(text, settings, self._keywords) if text else None
        self._is_enforced = lru_cache(MAX_CACHED_RESULTS)(self._evaluate_action)

    @property
    def names(self) -> list[str]:
        """The attributes that the settings read."""
        expressions = (self._action, *(limit.expression for limit in self._limits.values()))
        return [name for expression in expressions if expression for name in expression.names]

    def find_violations(self, record: ClosingRecord) -> list[str]:
        keys = [key for key, limit in self._limits.items() if limit.is_exceeded(record)]
        for key, outcome in record["exceeded"].items():
            if key not in self._limits and outcome != Outcome.ALREADY_EXITED:
                keys.append(key)
        if keys and self._action:
            values = self._action.read_values(record)
            return [key for key in keys if self._is_enforced(key, values)]
        return keys

    def list_missing_attributes(self) -> list[str]:
        """Return the names that a limit reads, and that no record so far has had."""
        expressions = [limit.expression for limit in self._limits.values()]
        return sorted({name for e in expressions for name in e.names if name not in e.found_names})

    def _evaluate_action(self, key: str, values: Values) -> bool:
        assert self._action
        evaluator = SiteEvaluator(self._action.build_ads(values))
        extra_attributes = self._keywords | {"SlotguardResource": key}
        return evaluator.evaluate(self._action.text, parse_action, extra_attributes).value != "log"
