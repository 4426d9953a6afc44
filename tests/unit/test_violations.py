import os
import re

from hypothesis import given
from hypothesis import strategies as st

from slotguard.model.status import FileUsage
from slotguard.model.units import MIB, escape_name
from slotguard.policy.recommendation import RequestRecommender
from slotguard.resources.disk import DISK
from slotguard.resources.disk.reasons import format_disk_reason
from slotguard.resources.memory import MEMORY

from .helpers import make_ads, make_settings

ROUNDING = {"Memory": "quantize(RequestMemory, {128})", "Disk": "quantize(RequestDisk, {80000})"}


def make_recommender(**settings):
    return RequestRecommender(make_settings(**settings), make_ads(), ROUNDING.get)


def test_usage_after_oom_kill_is_not_reported_below_limit(node):
    job = node.start_job()
    job.use_memory(4 * MIB, oom_count=1)
    node.advance_clock(10)
    assert "reached its memory limit of 128" in job.hold_reason
    assert "Last measured usage: 128" in job.hold_reason


def test_recommendation_follows_site_rounding():
    assert make_recommender().find_sufficient_request(MEMORY, 2049 * MIB) == 2176 * MIB
    assert make_recommender().find_sufficient_request(DISK, 100 * MIB) == 160000 * 1024


def test_no_request_is_recommended_if_limit_is_constant():
    recommendation = make_recommender(disk_limit_kb="10").format_recommendation(DISK, MIB)
    assert "whatever request_disk says" in recommendation


@given(st.binary(min_size=1, max_size=4000).map(os.fsdecode))
def test_any_file_name_is_escaped(name):
    reason = format_disk_reason(MIB, 2 * MIB, 1, [FileUsage(escape_name(name), MIB)])
    assert re.fullmatch(r"[ -~]{1,400}", reason)
    assert not set(reason) & set('"\\$')
