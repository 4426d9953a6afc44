from pathlib import Path

from slotguard.condor.config import Config

DUMP = """# Configuration from machine: node
EXECUTE = /var/lib/condor/execute
 # at: <Default>
SLOT2_EXECUTE = /scratch
 # at: /etc/condor/config.d/10-site, line 4
 # raw: SLOT2_EXECUTE = $(SCRATCH)
slotguard_file_limit @=end
  1000 *
  Cpus
@end
 # at: /etc/condor/config.d/10-site, line 6
STARTD.EXECUTE = /local
 # at: /etc/condor/config.d/10-site, line 9
"""


def test_startd_override_and_slot_execute_directory_are_read():
    assert Config.parse(DUMP).execute_directories == {Path("/local"), Path("/scratch")}


def test_multiline_value_keeps_its_origin():
    value, origin = Config.parse(DUMP).definitions["SLOTGUARD_FILE_LIMIT"]
    assert value.split() == ["1000", "*", "Cpus"]
    assert origin == "/etc/condor/config.d/10-site, line 6"
