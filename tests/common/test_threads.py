from types import SimpleNamespace

import torch

from habitat_sdb.common import threads


def test_threads_give_way_to_other_programs_and_come_back(monkeypatch, capsys):
    machine = SimpleNamespace(now=0.0, ours=0.0, busy=[0.0] * 6, threads=3)
    clock = SimpleNamespace(monotonic=lambda: machine.now, process_time=lambda: machine.ours)
    monkeypatch.setattr(threads, "time", clock)
    monkeypatch.setattr(threads.os, "sched_getaffinity", lambda pid: {0, 1, 2, 3})
    monkeypatch.setattr(
        threads.psutil, "cpu_times", lambda percpu: [SimpleNamespace(user=s, nice=0, system=0) for s in machine.busy]
    )
    monkeypatch.setattr(torch, "get_num_threads", lambda: machine.threads)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: setattr(machine, "threads", count))
    governor = threads.ThreadGovernor()

    def after_a_second(others):
        """Cores 4 and 5 are always busy, but are not ours to use."""
        machine.now += 1
        machine.ours += machine.threads
        machine.busy = [s + more for s, more in zip(machine.busy, [machine.threads, others, 0, 0, 1, 1], strict=True)]
        governor.adjust()
        return machine.threads

    assert [after_a_second(others) for others in (0, 1, 1.7, 4, 0.2)] == [3, 3, 2, 1, 3]
    assert capsys.readouterr().err.count("fewer threads") == 1
