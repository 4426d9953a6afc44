"""Journal event types. `public_name` and `message_id` are public and must not change."""

from enum import Enum
from syslog import LOG_ERR, LOG_INFO, LOG_NOTICE, LOG_WARNING


class Event(Enum):
    STARTED = ("started", "9d5ba4ae6d244b45b0edd9f520e1ea1c", LOG_INFO)
    RELOADED = ("reloaded", "9967a544800d4d84a5f40257c597997e", LOG_INFO)
    BAD_SETTINGS = ("bad_settings", "be897a9272bc4e489b1a998905c9ea0a", LOG_ERR)
    CONFINED = ("confined", "763c9453cbca4b658214b78321e9b6d7", LOG_INFO)
    NOT_ENFORCED = ("not_enforced", "269dbc581c8d40699cc1bbb5eafa664a", LOG_WARNING)
    ADS_DIFFER = ("ads_differ", "5779126d5bcc42ea8a195fd970de8546", LOG_WARNING)
    ORPHAN = ("orphan", "5e8e4e32bfdc41a7b243a7731c55ce9a", LOG_NOTICE)
    STARTD_SILENT = ("startd_silent", "94764ffd7ac3441e8f9b974fef36f6e3", LOG_WARNING)
    WARNING = ("warning", "b7c1e0a45d2f4f6c8e93a1d07c6b52e4", LOG_NOTICE)
    EXCEEDED = ("exceeded", "1a8422e4f00a4a3f8186b4700cc49f21", LOG_WARNING)
    BURSTING = ("bursting", "0c1f6f0d3b7e4c52a1d98e6b5f427a3c", LOG_INFO)
    HOLD_SENT = ("hold_sent", "4a8a6e3241db47768f352b08c9ffd54c", LOG_INFO)
    HOLD_FAILED = ("hold_failed", "2eb94d78564c409eae857e2ddbb18a28", LOG_ERR)
    FINISHED = ("finished", "2932abdc7eca4603af888c58b9975f52", LOG_INFO)
    DISK_SHORTAGE = ("disk_shortage", "6d7199d1ce724fbb88883162f7f6624b", LOG_WARNING)
    FAULT = ("fault", "a88d67dbcbc24697b1eb290d3f7748e4", LOG_ERR)

    def __init__(self, public_name: str, message_id: str, priority: int) -> None:
        self.public_name = public_name
        self.message_id = message_id
        self.priority = priority
