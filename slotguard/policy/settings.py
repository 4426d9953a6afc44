"""The SLOTGUARD_* settings, validated once when they are loaded."""

import difflib
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from slotguard import SlotguardError
from slotguard.model.resources import SETTING_PREFIX, Action, ResourceSpec, ResourceSpecs
from slotguard.policy.expressions import (
    EMPTY_ADS,
    Evaluation,
    EvaluationError,
    is_constant,
    parse_expression,
)

# The similarity at which a name without the exact prefix counts as a misspelled setting.
MISSPELLING_RATIO = 0.88
MIN_HOLD_TIMEOUT_SECONDS = 10


class Definition(NamedTuple):
    value: str
    origin: str  # file and line


def parse_amount(value: object, spec: ResourceSpec) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise EvaluationError("the value is not a number")
    if value < 0 or (value == 0 and not spec.allows_zero):
        raise EvaluationError(f"the value {value} is not positive")
    return value


def parse_action(value: object) -> Action:
    try:
        return Action(str(value).lower()) if value is not None else Action.HOLD
    except ValueError:
        raise EvaluationError('the value is not "hold", "evict" or "log"') from None


def parse_flag(value: object) -> bool:
    if value not in (None, True, False):
        raise EvaluationError("the value is not true or false")
    return bool(value)


def parse_percent(value: object) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= 100:
        raise EvaluationError("the value is not a number above 0 and up to 100")
    return value


def validate_expression(text: str, convert: Callable[[object], object]) -> str:
    """Raise `ValueError` for invalid syntax, and for a constant that `convert` rejects."""
    parse_expression(text)
    try:
        if is_constant(text):
            convert(Evaluation(text, EMPTY_ADS).get_value())
    except EvaluationError as error:
        raise ValueError(str(error)) from None
    return text


def validate_choice(text: str, convert: Callable[[object], object]) -> str:
    # A single word that names no attribute would be `undefined`, and give the default.
    word, actions = text.lower(), list(Action)
    is_near = word.isalpha() and word not in actions and difflib.get_close_matches(word, actions)
    if is_near or word in ("yes", "no", "on", "off"):
        raise ValueError(f"{text} is not a value of this setting, nor a likely attribute name")
    return validate_expression(text, convert)


def validate_metrics_file(text: str) -> str:
    if not re.fullmatch(r"/.*\.prom", text):
        raise ValueError("the value is not an absolute path that ends in .prom")
    return text


def parse_hold_route(text: str) -> str:
    if (route := text.strip('"').lower()) not in ("auto", "startd", "schedd"):
        raise ValueError("the value is not 'auto', 'startd' or 'schedd'")
    return route


def parse_hold_timeout(text: str) -> int:
    number = re.fullmatch(r"(\+?\d+(?:_\d+)*)(\.0*)?", text, re.ASCII)
    if not number or int(number[1]) < MIN_HOLD_TIMEOUT_SECONDS:
        raise ValueError(f"the value is not a whole number of {MIN_HOLD_TIMEOUT_SECONDS} or more")
    return int(number[1])


@dataclass(frozen=True)
class Options:
    """The settings that belong to no resource. The field names are public and stored."""

    action: str | None = None
    burst: str | None = None
    warning_percent: str = "90"
    metrics_file: str | None = None
    hold_via: str = "auto"
    hold_timeout: int = 300


# By field of `Options`. Each raises `ValueError`.
OPTION_PARSERS: dict[str, Callable[[str], Any]] = {
    "action": partial(validate_choice, convert=parse_action),
    "burst": partial(validate_choice, convert=parse_flag),
    "warning_percent": partial(validate_expression, convert=parse_percent),
    "metrics_file": validate_metrics_file,
    "hold_via": parse_hold_route,
    "hold_timeout": parse_hold_timeout,
}
OPTION_NAMES = {field: SETTING_PREFIX + field.upper() for field in OPTION_PARSERS}


@dataclass(frozen=True)
class Settings:
    specs: ResourceSpecs  # those that can be limited
    limits: Mapping[str, str]  # the expressions that the site has set, by resource key
    options: Options

    @property
    def allows_bursts(self) -> bool:
        text = self.options.burst
        return bool(text and (not is_constant(text) or EMPTY_ADS.evaluate(text)))

    def serialize(self) -> dict[str, object]:
        limits = {self.specs[key].setting: text for key, text in self.limits.items()}
        changed = vars(self.options).items() - vars(Options()).items()
        return limits | {OPTION_NAMES[field]: value for field, value in sorted(changed)}


def list_setting_names(specs: ResourceSpecs) -> list[str]:
    return [*(spec.setting for spec in specs.values() if spec.setting), *OPTION_NAMES.values()]


def is_slotguard_setting(name: str, known_names: list[str]) -> bool:
    """Also true of a name whose prefix is misspelled."""
    return name.startswith(SETTING_PREFIX) or bool(
        name.startswith("S")
        and difflib.get_close_matches(name, known_names, cutoff=MISSPELLING_RATIO)
    )


def format_setting_value(text: str) -> str:
    """Return `text` on one line, with escapes for characters such as a no-break space."""
    return repr(re.sub(r"[ \t\n]+", " ", text))[1:-1]


def parse_settings(definitions: Mapping[str, Definition], specs: ResourceSpecs) -> Settings:
    """`definitions` is all of HTCondor's configuration, with names in upper case."""
    specs = {key: spec for key, spec in specs.items() if spec.setting}
    known_names = list_setting_names(specs)
    values = {
        name: value
        for name, (value, origin) in definitions.items()
        if value and origin != "<Default>" and is_slotguard_setting(name, known_names)
    }
    problems = {}
    for name in values.keys() - known_names:
        closest = difflib.get_close_matches(name, known_names, n=1, cutoff=0)[0]
        problems[name] = f"there is no such setting; did you mean {closest}?"
    limits = {key: values[spec.setting] for key, spec in specs.items() if spec.setting in values}
    for key, text in limits.items():
        try:
            validate_expression(text, partial(parse_amount, spec=specs[key]))
        except ValueError as error:
            problems[specs[key].setting] = str(error)
    options: dict[str, Any] = {}
    for field, name in OPTION_NAMES.items():
        try:
            options |= {field: OPTION_PARSERS[field](values[name])} if name in values else {}
        except ValueError as error:
            problems[name] = str(error)
    if problems:
        raise SlotguardError(
            "; ".join(
                f"{name} = {format_setting_value(values[name])} ({definitions[name].origin}):"
                f" {problem}"
                for name, problem in sorted(problems.items())
            )
        )
    return Settings(specs, limits, Options(**options))
