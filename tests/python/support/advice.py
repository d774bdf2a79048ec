"""Takes advice out of the text of a message, so that a test follows what a user would read."""

import ast
import os
import re
import subprocess
import warnings

import pytest

from support import CLI

_STRING = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_ARGUMENT = rf"\w+=(?:\[(?:{_STRING}(?:, )?)*\]|{_STRING}|True|False|None|\d+)"


def error_of(kind, match, call, *args, **options):
    with pytest.raises(kind, match=match) as caught:
        call(*args, **options)
    return str(caught.value)


def warning_of(match, call, *args, **options):
    """The one warning that matches. Others may come beside it."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call(*args, **options)
    texts = [str(each.message) for each in caught]
    found = {text for text in texts if re.search(match, text)}
    assert len(found) == 1, texts
    return found.pop()


def choices_in(message):
    """Each list of keyword arguments that the message spells out, as a dict."""
    lists = re.findall(rf"{_ARGUMENT}(?:, {_ARGUMENT})*", message)
    calls = [ast.parse(f"call({each})", mode="eval").body for each in lists]
    assert calls, message
    return [{each.arg: ast.literal_eval(each.value) for each in call.keywords} for call in calls]


def arguments_in(message):
    (only,) = choices_in(message)
    return only


def paste(command):
    """Runs a command line in a shell, which is what undoes its quoting."""
    path = f"{CLI.parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-c", command], env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
