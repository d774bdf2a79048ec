"""Ways to damage a checkpoint of any shape, and the bookkeeping beside it."""

import json
import os
import zlib

from support.shapes import MARK


def flipped(data, offset):
    offset %= len(data)
    return data[:offset] + bytes([data[offset] ^ 0x10]) + data[offset + 1 :]


def harm_file(path, kind, offset=0):
    """Damages a file. A changed bit lands in a tensor, if the file has one, where loads read it.

    A "flipped" file keeps its time, as when a disk rots. A "rewritten" one does not.
    """
    data, before = path.read_bytes(), path.stat()
    if kind == "deleted":
        path.unlink()
    elif kind in ("cut", "emptied"):
        os.truncate(path, len(data) * 2 // 3 if kind == "cut" else 0)
    else:
        path.write_bytes(flipped(data, data.find(MARK) + offset % 8 if MARK in data else offset))
        # The kernel's clock is too coarse to tell this write from a save just before it.
        later_ns = {"flipped": 0, "rewritten": 1}[kind]
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + later_ns))


def parse_line(line):
    """The JSON of a checksummed line, or None if the line is unsound."""
    checksum, _, text = line.removesuffix(b"\n").partition(b" ")
    return json.loads(text) if checksum == b"%08x" % zlib.crc32(text) else None


def journal_lines(folder):
    """The lines that have an end."""
    journal = folder / ".waypost/journal"
    return journal.read_bytes().split(b"\n")[:-1] if journal.exists() else []


def journal_events(folder):
    return [event for event in map(parse_line, journal_lines(folder)) if event]


def flip_in_journal(folder, line, offset):
    """Flips a bit in one of the sound lines, or in the line break that parts it from the next."""
    lines, journal = journal_lines(folder), folder / ".waypost/journal"
    sound = [index for index, each in enumerate(lines) if parse_line(each)]
    index = sound[line % len(sound)]
    start = sum(len(each) + 1 for each in lines[:index])
    length = len(lines[index]) + (index + 1 < len(lines))
    journal.write_bytes(flipped(journal.read_bytes(), start + offset % length))


def tear_journal(folder, offset):
    """Leaves what a crash in the middle of an append does: the start of a line, with no end."""
    journal = folder / ".waypost/journal"
    if journal.read_bytes().endswith(b"\n"):
        line = journal_lines(folder)[-1]
        with journal.open("ab") as file:
            file.write(line[: 1 + offset % (len(line) - 1)])
