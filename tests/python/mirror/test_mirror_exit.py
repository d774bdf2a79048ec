"""However a process ends, each save reaches the mirror or the exit status says that it did not."""

import textwrap

import pytest

import waypost
from support import run_python, steps

START = """
import atexit, multiprocessing, sys, threading, waypost
def open_run():
    return waypost.Run(sys.argv[1], keep=waypost.Last(1), mirror=sys.argv[2])
def after_main(work):
    threading.Thread(target=lambda: (threading.main_thread().join(), work())).start()
def save_and_close(run):
    with run:
        run.save(1)
"""
ENDINGS = {
    "an older hook": "atexit.register(lambda: run.save(1)); run = open_run()",
    "a newer hook": "run = open_run(); run.save(0); atexit.register(run.save, 1)",
    "a hook that opens": "atexit.register(lambda: open_run().save(1))",
    "a thread that opens": "after_main(lambda: open_run().save(1))",
    "a thread that closes": "run = open_run(); after_main(lambda: save_and_close(run))",
    "a child's thread": """
        def child():
            run = open_run()
            after_main(lambda: run.save(1))
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
        sys.exit(process.exitcode)
    """,
    "a reopened run": "open_run().save(1); run = open_run()",
    "a run reopened without its mirror": "open_run().save(1); run = waypost.Run(sys.argv[1])",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_last_save_is_uploaded(folder, tmp_path, ending):
    run_python(START + textwrap.dedent(ENDINGS[ending]), folder, tmp_path / "store")
    assert steps(waypost.open(tmp_path / "store")) == [1]


@pytest.mark.parametrize("ending", ["an older hook", "a thread that closes", "a child's thread"])
def test_a_last_save_that_cannot_be_uploaded_fails_the_process(folder, tmp_path, ending):
    (tmp_path / "store").write_text("a file is in the way")
    code = START + textwrap.dedent(ENDINGS[ending])
    done = run_python(code, folder, tmp_path / "store/run", status=1)
    assert "not uploaded to the mirror: 'step-00000001.pt'" in done.stderr


@pytest.mark.parametrize("ending", ["main returns", "close", "a child returns"])
def test_a_daemon_that_goes_on_saving_does_not_hold_up_the_end(folder, tmp_path, ending):
    code = """
        import contextlib, itertools, numpy
        def job():
            run, busy = open_run(), threading.Event()
            run.track(weights=numpy.ones(300_000))
            def save_for_ever():
                # Python aborts if it ends while a daemon prints the error of the closed run.
                with contextlib.suppress(waypost.UsageError):
                    for step in itertools.count():
                        run.save(step)
                        if step == 3:
                            busy.set()
            threading.Thread(target=save_for_ever, daemon=True).start()
            busy.wait()
            if sys.argv[3] == "close":
                run.close()
        if sys.argv[3] == "a child returns":
            process = multiprocessing.get_context("fork").Process(target=job)
            process.start()
            process.join()
            sys.exit(process.exitcode)
        job()
    """
    run_python(START + textwrap.dedent(code), folder, tmp_path / "store", ending)
    uploaded = waypost.open(tmp_path / "store").latest.step
    # Without `close`, the exit may overtake one save that has not returned.
    assert uploaded >= max(3, waypost.open(folder).latest.step - (ending != "close"))


def test_a_child_ends_although_its_daemons_always_have_a_save_under_way(folder):
    code = """
        import itertools, numpy
        def job():
            def save_for_ever(name, busy):
                run = waypost.Run(f"{sys.argv[1]}/{name}", keep=waypost.Last(1))
                run.track(weights=numpy.ones(300_000))
                for step in itertools.count():
                    run.save(step)
                    if step == 3:
                        busy.set()
            events = {name: threading.Event() for name in "abcd"}
            for each in events.items():
                threading.Thread(target=save_for_ever, args=each, daemon=True).start()
            for busy in events.values():
                busy.wait()
        process = multiprocessing.get_context("fork").Process(target=job, daemon=True)
        process.start()
        process.join(60)
        sys.exit(process.exitcode != 0)
    """
    run_python(START + textwrap.dedent(code), folder)
    assert all(waypost.open(folder / name).latest.step >= 3 for name in "abcd")
