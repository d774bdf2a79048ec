"""Saves objects in one run, and resumes others from it."""

import copy

from waypost import Run


def state_of(objects):
    return copy.deepcopy({name: each.state_dict() for name, each in objects.items()})


def saved(folder, **objects):
    with Run(folder) as run:
        run.track(objects)
        return run.save(1).wait()


def resumed(folder, objects, *source, **options):
    with Run(folder) as run:
        run.track(objects)
        return run.resume(*source, **options)
