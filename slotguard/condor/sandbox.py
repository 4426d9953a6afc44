"""A job's `dir_N`, in the flat and the nested layout. The job can change everything inside it."""

import os
import re
import stat
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from slotguard import SlotguardError
from slotguard.condor.claim import Claim, build_claim, read_owner
from slotguard.linux.process import convert_to_uptime
from slotguard.model.units import KIB
from slotguard.policy.expressions import Ads, get_expression_text
from slotguard.policy.text_ad import TextAd

# A plain slot ad has about 9 KiB. One over this size is left to the startd.
MAX_AD_FILE_BYTES = 256 * KIB
DIRECTORY_NAME = re.compile(r"dir_([1-9][0-9]{0,8})")
# The attributes that a forged ad would change.
CHECKED_ATTRIBUTES = {
    ".machine.ad": ("Name", "Memory", "Disk"),
    ".job.ad": ("ClusterId", "ProcId", "Owner"),
}
SLOT_NAME = re.compile(r'"(([\w.-]+)[\w.@-]*)"', re.ASCII)


@dataclass(frozen=True)
class SandboxAds:
    texts: tuple[str, ...]  # in the order of `CHECKED_ATTRIBUTES`
    change_time: float  # the later ctime, in seconds since boot, which no user can set back

    @property
    def ads(self) -> Ads:
        return Ads(*map(TextAd, self.texts))

    def build_claim(self, starter_slot: str) -> Claim | None:
        """Return `None` unless the ads name a job in `starter_slot`."""
        ads = self.ads
        name = SLOT_NAME.fullmatch(get_expression_text(ads.slot, "Name") or "")
        if not name or starter_slot not in ("", name[2]):
            return None
        cluster_id, proc_id = (get_expression_text(ads.job, n) for n in ("ClusterId", "ProcId"))
        return build_claim(
            slot=name[1],
            job_id=f"{cluster_id}.{proc_id}",
            started=0,
            owner=read_owner(ads),
            schedd="",
            startd_holds=False,
            is_verified=False,
            slot_ad=self.texts[0],
            job_ad=self.texts[1],
        )


def parse_starter_pid(directory_name: str) -> int | None:
    match = DIRECTORY_NAME.fullmatch(directory_name)
    return int(match[1]) if match else None


class Sandbox:
    """Each method can block on the sandbox's file system."""

    def __init__(self, path: Path, condor_uid: int, volume_pid: int | None = None) -> None:
        """`volume_pid` is the starter, if it mounts a volume. That may be hidden from others, and
        an open descriptor would keep it from being unmounted."""
        self.path = path
        self._condor_uid = condor_uid
        self.scratch_prefix = ""  # as last seen
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_DIRECTORY
        self.fd = -1 if volume_pid else os.open(path, flags)
        self._volume_path = volume_pid and f"/proc/{volume_pid}/root{path}"

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)

    def _get_root_path(self) -> str:
        return self._volume_path or f"/proc/self/fd/{self.fd}"

    def find_scratch_path(self) -> str:
        """Only in the nested layout is `dir_N` not the job's, so a job cannot imitate that."""
        root = self._get_root_path()
        with suppress(OSError):
            if not self.scratch_prefix and os.stat(root).st_uid in (0, self._condor_uid):
                self.scratch_prefix = "scratch/" if os.lstat(f"{root}/scratch").st_uid else ""
        return f"{root}/{self.scratch_prefix}"

    def find_update_ad_path(self) -> str:
        scratch_path = self.find_scratch_path()
        directory = f"{self._get_root_path()}/htcondor/" if self.scratch_prefix else scratch_path
        return f"{directory}.update.ad"

    def get_owner_uid(self) -> int:
        return os.stat(self.find_scratch_path()).st_uid

    @cached_property
    def ad_directories(self) -> tuple[Path, Path]:
        return self.path, self.path / "scratch"

    def _read_ad_file(self, path: str) -> tuple[str, float]:
        """Return the text and the ctime."""
        # O_PATH opens nothing, so a FIFO or a device with the ad's name does no harm.
        path_fd = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        try:
            if not stat.S_ISREG((info := os.fstat(path_fd)).st_mode):
                raise SlotguardError("it is not a regular file")
            with open(os.open(f"/proc/self/fd/{path_fd}", os.O_NONBLOCK), "rb", 0) as file:
                data = file.read(min(info.st_size, MAX_AD_FILE_BYTES))
            if not data.endswith(b"\n") or len(data) == MAX_AD_FILE_BYTES:
                raise SlotguardError(f"it is incomplete, or over {MAX_AD_FILE_BYTES // KIB} KiB")
            return data.decode(errors="replace"), os.fstat(path_fd).st_ctime
        finally:
            os.close(path_fd)

    def read_ads(self) -> SandboxAds:
        prefix = self.find_scratch_path()
        files = (self._read_ad_file(prefix + name) for name in CHECKED_ATTRIBUTES)
        texts, change_times = zip(*files, strict=True)
        return SandboxAds(texts, convert_to_uptime(max(change_times)))

    def has_ads(self, expected: SandboxAds) -> bool:
        with suppress(OSError, SlotguardError):
            return self.read_ads().texts == expected.texts
        return False

    def find_ad_mismatches(self, startd_ads: Ads) -> list[str]:
        mismatches = []
        # A static slot's Disk follows the free space.
        ignored_name = None if startd_ads.evaluate("MY.DynamicSlot") is True else "Disk"
        for (file_name, names), expected in zip(
            CHECKED_ATTRIBUTES.items(), (startd_ads.slot, startd_ads.job), strict=True
        ):
            try:
                ad = TextAd(self._read_ad_file(self.find_scratch_path() + file_name)[0])
            except SlotguardError as error:
                mismatches.append(f"{file_name}: {error}")
            except OSError as error:
                mismatches.append(f"{file_name}: {error.strerror}")
            else:
                differing = [
                    name
                    for name in names
                    if name != ignored_name
                    and get_expression_text(ad, name) != get_expression_text(expected, name)
                ]
                if differing:
                    mismatches.append(f"{file_name}: wrong {', '.join(differing)}")
        return mismatches
