"""Read the job history of every schedd. The bindings can hang, so each is a child process."""

from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor

import msgspec

from slotguard import SlotguardError
from slotguard.condor import tools
from slotguard.model.records import ClosingRecord

MAX_CONCURRENT_QUERIES, QUERY_TIMEOUT_SECONDS = 8, 300


class PoolHistory:
    def __init__(
        self, since_time: int, owner: str | None, attribute_names: Collection[str]
    ) -> None:
        self._arguments = (str(since_time), owner or "", *attribute_names)
        self.problems: dict[str, str] = {}  # by schedd, once `read_records` has ended

    def read_records(self) -> Iterator[ClosingRecord]:
        names = tools.run_command("condor_status", "-schedd", "-af", "Name").splitlines()
        with ThreadPoolExecutor(MAX_CONCURRENT_QUERIES) as executor:
            for text in executor.map(self._query_schedd, names):
                yield from map(msgspec.json.decode, text.splitlines())

    def _query_schedd(self, name: str) -> str:
        command = tools.build_module_command(
            "slotguard.condor.read_history", name, *self._arguments
        )
        try:
            return tools.run_command(*command, timeout_seconds=QUERY_TIMEOUT_SECONDS)
        except SlotguardError as error:
            self.problems[name] = str(error)
            return ""
