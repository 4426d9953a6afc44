import select
from functools import partial

from slotguard.daemon.sampler import NodeSampler


def test_long_batch_of_callbacks_gives_way_to_event_loop_and_then_resumes():
    results = []
    sampler = NodeSampler(lambda: float(len(results)), executor=None)  # Each takes a second.
    for index in range(3):
        sampler.post(partial(results.append, index))
    sampler.call_at(0, partial(results.append, "timer"))
    sampler.run_ready()
    assert results == [0]
    while select.select([sampler._epoll], [], [], 0)[0]:
        sampler.run_ready()
    assert results == [0, 1, 2, "timer"]
    sampler.close()
