import classad2

from slotguard.policy.expressions import Ads
from slotguard.policy.job_policy import JobPolicy
from slotguard.policy.settings import Definition, parse_settings
from slotguard.resources import SPECS


def make_ads(slot="Memory = 2048; Disk = 1000000; Cpus = 2", job="RequestDisk = 900000"):
    return Ads(classad2.ClassAd(f"[{slot}]"), classad2.ClassAd(f"[{job}]"))


def make_settings(**values):
    definitions = {
        f"SLOTGUARD_{name.upper()}": Definition(value, "site.conf, line 3")
        for name, value in values.items()
    }
    return parse_settings(definitions, SPECS)


def compute_limit(key, settings, ads):
    return JobPolicy(settings, ads).limits[key]
