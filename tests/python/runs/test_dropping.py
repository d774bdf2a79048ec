"""Objects that are dropped without being closed. A hang would hold the GIL, so each is a script."""

import textwrap

import pytest

import waypost
from support import run_python, steps

# `start` returns a run in the middle of a save, whose background copy waits for `go`.
PRELUDE = """
import faulthandler, gc, sys, threading, time, torch, waypost

faulthandler.dump_traceback_later(120, exit=True)
folder, begun, go = sys.argv[1], threading.Event(), threading.Event()
make = waypost._core.LateCopy.run

def stalled(native):
    begun.set()
    go.wait()
    gc.collect()
    make(native)

def start():
    weight = torch.nn.Parameter(torch.ones(100_000))
    run = waypost.Run(folder, overlap=True)
    run.track(weight=weight, optimizer=torch.optim.SGD([weight], 1.0))
    run.save(1)
    begun.wait()
    return run

waypost._core.LateCopy.run = stalled
gc.disable()
"""
DROPS = {
    "by its last reference": """
        run = start()
        gc.collect()  # With torch 2.6, a cycle of garbage still holds the frame of `start`.
        threading.Timer(0.2, go.set).start()
        del run
        assert waypost.open(folder).latest.step == 1
    """,
    "by the collector on the copy thread": """
        run = start()
        run.cycle = run
        del run
        go.set()
        assert next(waypost.open(folder).follow(timeout=60)).step == 1
    """,
    "at exit": """
        run = start()
        threading.Thread(target=lambda: (threading.main_thread().join(), go.set())).start()
    """,
    # The main thread goes on only if the engine's destructor has let go of the GIL.
    "while another thread opens the folder": """
        run = start()
        threading.Thread(target=delattr, args=(run, "_engine")).start()
        time.sleep(0.2)
        threading.Timer(0.2, go.set).start()
        assert waypost.Run(folder).latest.step == 1
    """,
}


@pytest.mark.parametrize("drop", DROPS)
def test_a_dropped_run_finishes_its_save(folder, drop):
    run_python(PRELUDE + textwrap.dedent(DROPS[drop]), folder)
    assert waypost.open(folder).latest.load()["weight"].unique().tolist() == [1.0]


def test_a_dropped_hold_or_follower_lets_its_checkpoint_go(folder):
    with waypost.Run(folder, keep=waypost.Last(1)) as run:
        run.save(1, wait=True)
        hold, follower = run._view.hold(1), run._view.follow(None)
        follower.next()
        run.save(2, wait=True)
        assert steps(run) == [1, 2]
        del hold, follower
        run.save(3, wait=True)
        assert steps(run) == [3]
