"""The state machine of one run of one job, from its sandbox's creation to its starter's exit.

A job moves right when the startd has verified its ads, and when it has a violation to be held or
evicted for. So none is held on unverified ads, which give it only its first limits. It moves down
when its payload, the process that the starter runs for it, spawns and exits. A checkpoint restart
spawns a new payload.

    payload   | unverified           verified    with a violation
    ----------+---------------------------------------------------
    none yet  | UNVERIFIED           STARTING    TERMINATING_IDLE
    running   | UNVERIFIED_RUNNING   RUNNING     TERMINATING
    exited    | UNVERIFIED_EXITED    EXITED      TERMINATED

A job that cannot be verified, and a data slot, are UNMANAGED. Every state ends in CLOSED.
"""

from enum import Enum, auto


class JobState(Enum):
    UNVERIFIED = auto()
    UNVERIFIED_RUNNING = auto()
    UNVERIFIED_EXITED = auto()
    STARTING = auto()
    RUNNING = auto()
    EXITED = auto()
    TERMINATING_IDLE = auto()
    TERMINATING = auto()
    TERMINATED = auto()
    UNMANAGED = auto()
    CLOSED = auto()


class JobEvent(Enum):
    READ_ADS = auto()  # from the sandbox
    VERIFY = auto()
    EXCLUDE = auto()  # It is a data slot, or no startd that the daemon asks runs it.
    SPAWN = auto()
    EXIT = auto()
    VIOLATE = auto()
    CLOSE = auto()


class Effect(Enum):
    ATTACH = auto()  # open the payload's cgroup, apply the limits, and watch for its exit
    DETACH = auto()  # close them, and watch for the next spawn
    CHECK_UNVERIFIED = auto()  # watch for a reason to verify at once
    LOAD_POLICY = auto()  # from the latest ads
    APPLY_LIMITS = auto()
    TERMINATE = auto()  # freeze, and hold or evict
    CANCEL_TERMINATION = auto()  # unless the startd has begun it
    UNMANAGE = auto()
    FINISH = auto()  # write the closing record, and close all descriptors


type Transition = tuple[JobState, tuple[Effect, ...]]

S, E, F = JobState, JobEvent, Effect
TRANSITIONS: dict[JobState, dict[JobEvent, Transition]] = {
    S.UNVERIFIED: {
        E.READ_ADS: (S.UNVERIFIED, (F.LOAD_POLICY,)),
        E.SPAWN: (S.UNVERIFIED_RUNNING, (F.ATTACH, F.CHECK_UNVERIFIED)),
        E.VERIFY: (S.STARTING, (F.LOAD_POLICY,)),
        E.EXCLUDE: (S.UNMANAGED, (F.UNMANAGE,)),
    },
    S.UNVERIFIED_RUNNING: {
        E.READ_ADS: (S.UNVERIFIED_RUNNING, (F.LOAD_POLICY,)),
        E.EXIT: (S.UNVERIFIED_EXITED, (F.DETACH, F.APPLY_LIMITS)),
        E.VERIFY: (S.RUNNING, (F.LOAD_POLICY,)),
        E.EXCLUDE: (S.UNMANAGED, (F.UNMANAGE,)),
    },
    S.UNVERIFIED_EXITED: {
        E.READ_ADS: (S.UNVERIFIED_EXITED, (F.LOAD_POLICY,)),
        E.SPAWN: (S.UNVERIFIED_RUNNING, (F.ATTACH, F.CHECK_UNVERIFIED)),
        E.VERIFY: (S.EXITED, (F.LOAD_POLICY,)),
        E.EXCLUDE: (S.UNMANAGED, (F.UNMANAGE,)),
    },
    S.STARTING: {
        E.SPAWN: (S.RUNNING, (F.ATTACH,)),
        E.EXIT: (S.EXITED, (F.APPLY_LIMITS,)),  # The payload ran unseen, says the startd.
        E.VIOLATE: (S.TERMINATING_IDLE, (F.TERMINATE, F.APPLY_LIMITS)),
    },
    S.RUNNING: {
        E.EXIT: (S.EXITED, (F.DETACH, F.APPLY_LIMITS)),
        E.VIOLATE: (S.TERMINATING, (F.TERMINATE, F.APPLY_LIMITS)),
    },
    S.EXITED: {
        E.SPAWN: (S.RUNNING, (F.ATTACH,)),
        E.VIOLATE: (S.TERMINATING_IDLE, (F.TERMINATE, F.APPLY_LIMITS)),
    },
    S.TERMINATING_IDLE: {
        E.SPAWN: (S.TERMINATING, (F.ATTACH,)),
        E.VIOLATE: (S.TERMINATING_IDLE, (F.TERMINATE, F.APPLY_LIMITS)),
    },
    S.TERMINATING: {
        E.EXIT: (S.TERMINATED, (F.CANCEL_TERMINATION, F.DETACH, F.APPLY_LIMITS)),
        E.VIOLATE: (S.TERMINATING, (F.TERMINATE, F.APPLY_LIMITS)),
    },
    S.TERMINATED: {
        E.SPAWN: (S.TERMINATING, (F.ATTACH, F.TERMINATE)),
        E.VIOLATE: (S.TERMINATING_IDLE, (F.TERMINATE, F.APPLY_LIMITS)),
    },
    S.UNMANAGED: {},
}
for _transitions in TRANSITIONS.values():
    _transitions[E.CLOSE] = (S.CLOSED, (F.FINISH,))

RUNNING_STATES = frozenset((S.UNVERIFIED_RUNNING, S.RUNNING, S.TERMINATING))
EXITED_STATES = frozenset((S.UNVERIFIED_EXITED, S.EXITED, S.TERMINATED))


class IllegalEventError(Exception):
    pass


def apply_event(state: JobState, event: JobEvent) -> Transition:
    """Return the next state, and the effects to run in order."""
    try:
        return TRANSITIONS[state][event]
    except KeyError:
        raise IllegalEventError(f"event {event.name} is illegal in state {state.name}") from None
