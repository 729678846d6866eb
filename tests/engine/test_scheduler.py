"""Which task fails when workers crash, with handles that follow a script."""

from contextlib import closing
from dataclasses import dataclass
from threading import Event

from raycd.core.box import Box
from raycd.engine.tasks import Task, TaskResult
from raycd.execution.protocol import WorkerLostError
from raycd.execution.scheduler import MAX_CRASHES, Scheduler

TASK = Task(Box.of((1, 1)), {0: ()})


@dataclass
class Scripted:
    """A pool of `count` handles, whose first `crash_count` calls lose their worker."""

    count: int
    crash_count: int
    calls: int = 0

    def create_handle(self):
        return self

    def get_target_size(self, ready):
        return self.count

    def run(self, task):
        self.calls += 1
        if self.calls <= self.crash_count:
            raise WorkerLostError("It died.")
        yield TaskResult(tuple(task.records))

    def start(self, *_):
        pass

    interrupt = close = start


def test_a_task_fails_after_max_worker_crashes():
    pool = Scripted(count=1, crash_count=100)
    with closing(Scheduler(pool, slots=1)) as scheduler:
        ((_, report),) = scheduler.run([TASK])
    assert (report.failure.cause, pool.calls) == ("It died.", MAX_CRASHES)


def test_task_survives_the_loss_of_a_node_with_many_workers():
    pool, never = Scripted(count=9, crash_count=8), Event()
    with closing(Scheduler(pool, slots=1)) as scheduler:
        scheduler.wait_for_workers(pool.count)
        pool.start, pool.interrupt = never.wait, never.set  # the node does not come back
        ((_, report),) = scheduler.run([TASK])
    assert (report.steps, report.failure) == ((0,), None)
