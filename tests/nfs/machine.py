"""A Python process that Waypost takes for another machine, and that a test gives code to run."""

import ast
import contextlib
import ctypes
import multiprocessing
import os
import signal
import socket
import textwrap
import traceback
import warnings

import numpy as np

import waypost

_NEW_HOST_NAME, _NEW_PROCESS_IDS = 0x0400_0000, 0x2000_0000  # CLONE_NEWUTS and CLONE_NEWPID.


class Machine:
    """Has a host name and process ids of its own. It is a fork, since imports are slow here."""

    def __init__(self, name, folder):
        self.name = name
        self.warnings = []
        self._pipe, theirs = multiprocessing.Pipe()
        self._keeper = multiprocessing.get_context("fork").Process(
            target=_boot, args=(name, folder, theirs)
        )
        self._keeper.start()
        theirs.close()
        self._pid = self._pipe.recv()

    def __call__(self, code):
        """Runs the code there, and returns the value of its last line if that is an expression."""
        self.send(code)
        return self.result()

    def send(self, code):
        self._pipe.send(textwrap.dedent(code))

    def result(self):
        value, failure, warned = self._pipe.recv()
        self.warnings += warned
        for message in warned:
            print(f"{self.name} warned: {message}")
        if failure:
            error, trace = failure
            raise error from RuntimeError(f"on {self.name}:\n{trace}")
        return value

    def kill(self):
        if self._keeper.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
        self._keeper.join()

    close = kill


def _boot(name, folder, pipe):
    if ctypes.CDLL(None, use_errno=True).unshare(_NEW_HOST_NAME | _NEW_PROCESS_IDS):
        raise OSError(ctypes.get_errno(), "could not unshare")
    socket.sethostname(name)
    if pid := os.fork():  # Only a child is in the new namespace of process ids.
        pipe.send(pid)
        os.waitpid(pid, 0)
        return
    try:
        _serve(pipe, {"waypost": waypost, "np": np, "folder": folder})
    finally:
        os._exit(1)


def _serve(pipe, names):
    while True:
        lines = ast.parse(pipe.recv()).body
        last = lines.pop().value if isinstance(lines[-1], ast.Expr) else None
        value = failure = None
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            try:
                exec(compile(ast.Module(lines, []), "<sent>", "exec"), names)
                if last:
                    value = eval(compile(ast.Expression(last), "<sent>", "eval"), names)
            except Exception as error:
                failure = error, traceback.format_exc()
        pipe.send((value, failure, [str(each.message) for each in warned]))
