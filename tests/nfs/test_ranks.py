"""Two ranks of one job, each on its own NFS mount."""

import torch
import torch._dynamo  # Optimizers import it, which each machine would do again.
import torch.distributed

import waypost
import waypost.distributed

JOB = """
    import torch
    from waypost.distributed import Run

    torch.distributed.init_process_group("gloo", "file://{meeting}", world_size=2, rank={rank})

    def train(path, last):
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(600, 600))
        optimizer = torch.optim.Adam(model.parameters())
        torch.manual_seed({rank})
        with Run(path, keep=[waypost.Last(2)], timeout=120) as run:
            run.track(model=model, optimizer=optimizer)
            run.resume()
            resumed = run.step
            for step in range(resumed + 1, last + 1):
                optimizer.zero_grad()
                model(torch.randn(2, 600)).square().mean().backward()
                optimizer.step()
                run.save(step).wait()
        return resumed, model.module.weight.detach().numpy().tobytes()
"""


def on_all(ranks, code):
    for rank in ranks:
        rank.send(code)
    return [rank.result() for rank in ranks]


def start_job(start, meeting, mounts):
    ranks = [start(f"{meeting.name}-node{mount}", mount) for mount in mounts]
    for number, rank in enumerate(ranks):
        rank.send(JOB.format(meeting=meeting, rank=number))
    for rank in ranks:
        rank.result()
    return ranks


def test_two_ranks_save_and_resume_exactly(start, folder, tmp_path):
    ranks = start_job(start, tmp_path / "first", mounts=[0, 1])
    unbroken = [weights for _, weights in on_all(ranks, f"train('{tmp_path}/local', 5)")]
    assert not ranks[1]("folder.exists()")  # Its mount now remembers that there is no such folder.
    assert [resumed for resumed, _ in on_all(ranks, "train(folder, 3)")] == [0, 0]

    # The job is requeued, and each rank lands on the other's mount.
    requeued = start_job(start, tmp_path / "second", mounts=[1, 0])
    results = on_all(requeued, "train(folder, 5)")
    assert [resumed for resumed, _ in results] == [3, 3]
    exact = [weights for _, weights in results] == unbroken
    assert exact
    checkpoints = waypost.open(folder).checkpoints
    assert [each.step for each in checkpoints] == [4, 5]
    assert all(waypost.verify(each.path).ok for each in checkpoints)
    saved = checkpoints[-1].load()["model"]["weight"]
    assert torch.equal(saved.flatten(), torch.frombuffer(bytearray(unbroken[0]), dtype=saved.dtype))
