"""Queries to the startd, with a script in place of `condor_status`."""

import tracemalloc

from slotguard.condor.config import Config
from slotguard.condor.startd import StartdClient
from slotguard.model.units import MIB

SLOT_LINES = """\
[ MyType = "Machine"; Name = "slot{index}@node"; JobId = "1.{index}"; JobStart = 5 ]
[ MyType = "Slot.Config"; Padding = "{padding}" ]
[ MyType = "Slot.Claim"; Owner = "a\rb" ]
"""


def test_memory_of_query_does_not_grow_with_its_output(tmp_path, monkeypatch):
    slots = (SLOT_LINES.format(index=index, padding="x" * 40_000) for index in range(255))
    (tmp_path / "output").write_text("".join(slots))
    (tmp_path / "condor_status").write_text(f"#!/bin/sh\nexec /bin/cat {tmp_path}/output\n")
    (tmp_path / "condor_status").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    config = Config.parse("STARTD_ADDRESS_FILE = /dev/null\n # at: file\n")
    tracemalloc.start()
    try:
        claims = StartdClient().query_claims(config, ["slot1"])
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(claims) == 255
    assert claims["slot254"].job_ad == '[ MyType = "Slot.Claim"; Owner = "a\rb" ]'
    assert peak_bytes < MIB
