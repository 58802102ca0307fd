"""When the clock asks for a checkpoint, however long a write takes."""

from types import SimpleNamespace

import pytest

from conf.compose import compose
from runtime.control import checkpointer
from runtime.control.background import FileThread


@pytest.mark.parametrize(
    ("in_place", "write_minutes", "next_minute"),
    [(False, 10, 30), (False, 45, 45), (True, 28, 58), (True, 45, 75)],
)
def test_a_slow_write_leaves_time_to_train(monkeypatch, in_place, write_minutes, next_minute):
    minute, tasks = 0, []

    def add(task):
        tasks.append(SimpleNamespace(done=True, ranks=[], on_done=task.on_done))
        return tasks[-1]

    monkeypatch.setattr(checkpointer, "time", SimpleNamespace(monotonic=lambda: 60 * minute))
    dispatcher = SimpleNamespace(all_ranks=[0], add=add)
    saver = checkpointer.Checkpointer(
        None, compose([]), 0, dispatcher, FileThread(60), in_place=in_place
    )
    list(saver.save(1, {}, None, last=False))
    while not saver.is_due(2) and minute < 100:
        minute += 1
        if minute == write_minutes:
            for _ in ("write", "publish"):
                tasks[-1].on_done(tasks[-1])
    assert minute == next_minute
