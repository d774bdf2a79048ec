"""`Batches` in a distributed run."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler

import waypost
from support import needs_torch
from support.batches import Noisy, Staying, loader_of
from support.ranks import on_ranks
from waypost import Batches

pytestmark = needs_torch("2.5")


def take(folder, batches, count, nested=False, **options):
    """Resumes, takes so many batches, and saves after each."""
    from waypost.distributed import Run

    seen = []
    with Run(folder) as run:
        run.track({"data": {"train": batches}} if nested else {"batches": batches})
        run.resume(**options)
        for batch in itertools.islice(batches, count):
            seen.append((batch, batches.epoch, batches.ends_epoch))
            run.save(run.step + 1)
    return seen


def shared_out(batch_size=2):
    return Batches(loader_of(Noisy(24), batch_size, sampler=DistributedSampler(range(24))))


def test_every_rank_resumes_its_own_position_without_a_warning(tmp_path):
    makers = {
        "shared out": shared_out,
        "own order": lambda: Batches(loader_of(Noisy(), shuffle=True)),
        "uneven streams": lambda: Batches(loader_of(Staying(5 + 6 * dist.get_rank()))),
    }

    def job(rank):
        for (name, make), nested in itertools.product(makers.items(), (False, True)):
            torch.manual_seed(rank)
            unbroken = take(tmp_path / f"{name} {nested}", make(), 8, nested)
            resumed = []
            for attempt, count in enumerate((2, 1, 3, 2)):
                torch.manual_seed(rank + 10 * attempt)
                resumed += take(tmp_path / f"stopped {name} {nested}", make(), count, nested)
            assert resumed == unbroken, name
        return unbroken

    first, second = on_ranks(2, job)
    assert [first[-1][1], second[-1][1]] == [3, 1]
    assert waypost.open(tmp_path / "shared out False").latest.load()["batches"]["epoch"] == 1


def test_ranks_with_one_seed_draw_alike_only_if_their_sampler_has_one_rank():
    def job(rank):
        samplers = (range(rank, 8, 2), DistributedSampler(range(8), num_replicas=1, rank=0))
        return [next(Batches(loader_of(Noisy(), sampler=each), seed=1)) for each in samplers]

    (own, shared), (others, others_shared) = on_ranks(2, job)
    assert {each[2:] for each in own}.isdisjoint(each[2:] for each in others)
    assert shared == others_shared


@pytest.mark.parametrize(("ranks", "batch_size"), [(1, 4), (3, 2)])
def test_another_number_of_ranks_finishes_the_epoch_and_says_so(folder, ranks, batch_size):
    def later(rank):
        with pytest.warns(UserWarning, match="'batches' is not exact.*by 2 ranks and is now by"):
            return take(folder, shared_out(batch_size), 12 // (ranks * batch_size), skip=["rng"])

    before = on_ranks(2, lambda rank: take(folder, shared_out(), 9))
    after = on_ranks(ranks, later)
    assert all(seen[-1][1:] == (1, True) for seen in after)
    samples = [each for seen in before + after for batch, *_ in seen for each in batch]
    assert sorted(index for index, epoch, *_ in samples if epoch == 1) == list(range(24))


def test_ranks_with_orders_of_their_own_keep_them_apart_in_a_larger_job(folder):
    def job(rank):
        return take(folder, Batches(loader_of(range(99), shuffle=True)), 1, skip=["rng"])[0][0]

    def later(rank):
        with pytest.warns(UserWarning, match="by 1 ranks and is now by 2"):
            return job(rank)

    on_ranks(1, job)
    first, second = on_ranks(2, later)
    assert first != second
