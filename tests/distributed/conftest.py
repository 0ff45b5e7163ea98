"""Gloo ranks that stay up for all of these tests, since each takes seconds to start."""

import datetime
import faulthandler
import multiprocessing.connection
import traceback

import pytest
import torch
import torch.distributed as dist

PATIENCE_SECONDS = 300


def _serve(rank, count, store, pipe):
    faulthandler.enable()  # or a rank that aborts does not say where
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=PATIENCE_SECONDS)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=count, rank=rank)
    while True:
        function, arguments = pipe.recv()
        try:
            function(*arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(f"rank {rank}: {traceback.format_exc()}")


class Ranks:
    def __init__(self, folders, count=2):
        self._folders, self.count = folders, count
        self._workers = {}

    def run(self, function, *arguments):
        """A failure may leave the other ranks waiting, so all are then started afresh."""
        self._workers = self._workers or self._start()
        waiting = set(self._workers)
        try:
            for pipe in waiting:
                pipe.send((function, arguments))
            while waiting:
                ready = multiprocessing.connection.wait(waiting, PATIENCE_SECONDS)
                assert ready, "a rank hangs"
                waiting -= set(ready)
                for failure in filter(None, (pipe.recv() for pipe in ready)):
                    pytest.fail(failure, pytrace=False)
        except BaseException:
            self.stop()
            raise

    def stop(self):
        for process in self._workers.values():
            process.kill()
            process.join()
        self._workers = {}

    def _start(self):
        context = multiprocessing.get_context("spawn")
        store = self._folders.mktemp("ranks") / "store"
        workers = {}
        for rank in range(self.count):
            ours, theirs = context.Pipe()
            workers[ours] = context.Process(
                target=_serve, args=(rank, self.count, store, theirs), daemon=True
            )
            workers[ours].start()
        return workers


@pytest.fixture(scope="package")
def ranks(tmp_path_factory):
    ranks = Ranks(tmp_path_factory)
    yield ranks
    ranks.stop()
