"""HTCondor's configuration, as the node's own `condor_config_val` reads it."""

import pwd
import re
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from slotguard import SlotguardError
from slotguard.condor.tools import run_command
from slotguard.model.resources import SETTING_PREFIX
from slotguard.policy.settings import Definition

DEFINITION = re.compile(
    r"^(?P<name>[\w.]+) (?:=(?P<value>.*)|@=(?P<tag>\w+)\n(?P<lines>(?:.*\n)*?)@(?P=tag))\n"
    r" # at: (?P<origin>.*)",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Config:
    """The startd's view, with names in upper case."""

    definitions: dict[str, Definition]

    @staticmethod
    def is_installed() -> bool:
        return bool(shutil.which("condor_config_val"))

    @classmethod
    def read(cls) -> "Config":
        dump = run_command(
            "condor_config_val", "-subsystem", "STARTD", "-dump", "-expand", "-verbose"
        )
        return cls.parse(dump)

    @classmethod
    def parse(cls, dump: str) -> "Config":
        definitions = {
            entry["name"].upper(): Definition(
                (entry["value"] or entry["lines"] or "").strip(), entry["origin"]
            )
            for entry in DEFINITION.finditer(dump)
        }
        overrides = {
            name[7:]: definitions.pop(name) for name in list(definitions) if name[:7] == "STARTD."
        }
        return cls(definitions | overrides)

    def copy_with_settings(self, lines: list[str], origin: str) -> "Config":
        added = {}
        for name, equals, value in (line.partition("=") for line in lines):
            if not equals or not name.strip().upper().startswith(SETTING_PREFIX):
                raise SlotguardError(f"{origin} takes `{SETTING_PREFIX}NAME = value`, not {name!a}")
            added[name.strip().upper()] = Definition(value.strip(), origin)
        return Config(self.definitions | added)

    def is_equivalent(self, other: "Config") -> bool:
        """Ignores the values that differ in each process that reads the configuration."""
        changed = self.definitions.items() ^ other.definitions.items()
        return all(definition.origin in ("<Detected>", "<Default>") for _, definition in changed)

    @cached_property
    def origins(self) -> dict[str, str]:
        return {name: definition.origin for name, definition in self.definitions.items()}

    def get(self, name: str) -> str:
        return self.definitions[name].value if name in self.definitions else ""

    def find_values(self, pattern: str) -> list[str]:
        """Return the non-empty values of all settings whose names match `pattern`."""
        names = filter(re.compile(pattern).fullmatch, self.definitions)
        return [value for name in names if (value := self.get(name))]

    @cached_property
    def execute_directories(self) -> frozenset[Path]:
        return frozenset(map(Path, self.find_values(r"(\w+\.)?(SLOT\d+_|SLOT_TYPE_\d+_)?EXECUTE")))

    @cached_property
    def hooks(self) -> frozenset[str]:
        return frozenset(self.find_values(r".*_HOOK_(PREPARE_JOB.*|UPDATE_JOB_INFO|JOB_EXIT)"))

    @cached_property
    def copied_job_attributes(self) -> list[str]:
        """The names that the startd copies from the job ad into the slot ad."""
        return re.findall(r"\w+", " ".join(self.find_values("(SYSTEM_)?STARTD_JOB_(ATTR|EXPR)S")))

    @cached_property
    def uses_process_groups(self) -> bool:
        """If true, the job's first process leads a session."""
        return self.get("USE_PROCESS_GROUPS").lower() in ("", "true", "t", "1")

    @cached_property
    def slot_execute_names(self) -> list[str]:
        return list(filter(re.compile(r"SLOT\d+_EXECUTE").fullmatch, self.definitions))

    def get_execute_directory(self, slot_id: object) -> Path:
        return Path(self.get(f"SLOT{slot_id}_EXECUTE") or self.get("EXECUTE") or "/")

    def get_request_rounding(self, request: str) -> str:
        """Return the expression with which the startd rounds a `request`, such as "Disk"."""
        return self.get(f"MODIFY_REQUEST_EXPR_REQUEST{request.upper()}")

    @cached_property
    def condor_uid(self) -> int:
        if ids := re.fullmatch(r"(\d+)\.\d+", self.get("CONDOR_IDS")):
            return int(ids[1])
        try:
            return pwd.getpwnam("condor").pw_uid
        except KeyError:
            raise SlotguardError("there is no user condor, and CONDOR_IDS is not set") from None
