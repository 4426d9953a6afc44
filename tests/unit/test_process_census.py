"""Searches for the processes of many jobs, as after a start of the daemon."""

from collections import Counter
from unittest.mock import Mock

import pytest

from slotguard.condor import process_census
from slotguard.linux.process import ProcessStat

PIDS = range(5_000_000, 5_000_010)  # above the kernel's maximum


@pytest.fixture
def search(tmp_path, monkeypatch):
    """Calling it runs a search. Its `on_read` runs before each process is read."""

    def read_entry(pid):
        search.on_read()
        search.read_counts[pid] += 1
        return process_census.Entry(ProcessStat(pid, "job", 1, 1, 0, 0, 0))

    (tmp_path / "cgroup.procs").write_text("\n".join(map(str, PIDS)))
    monkeypatch.setattr(process_census, "read_entry", read_entry)
    census = process_census.ProcessCensus(lambda: search.now)
    starter = Mock(
        read_cgroup_path=lambda: tmp_path, process=Mock(start_time=1, parent_pid=PIDS[0])
    )
    search = Mock(now=100, read_counts=Counter(), on_read=lambda: None)
    search.side_effect = lambda: census.find_unmigrated_pids(starter, [], Mock(list_pids=list))
    return search


def test_overlapping_searches_share_what_they_have_read(search):
    def start_second_search_halfway():
        if search.read_counts.total() == len(PIDS) // 2 and search.call_count == 1:
            search()

    search.on_read = start_second_search_halfway
    search()
    assert search.read_counts.total() == len(PIDS) + 1


@pytest.mark.parametrize(("gap_seconds", "expected_count"), [(5, 1), (60, 2)])
def test_processes_are_read_again_only_after_long_gap(search, gap_seconds, expected_count):
    search()
    search.now += gap_seconds
    search()
    assert search.read_counts == dict.fromkeys(PIDS, expected_count)
