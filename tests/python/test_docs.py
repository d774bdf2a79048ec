"""Every code block of the README and the docs runs as written, page by page, in an empty folder."""

import contextlib
import itertools
import re
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import waypost
from support import ROOT, cli_json, data_offset, flip, names, steps
from support.manual import PAGES, blocks, shell
from waypost import Best, Last

# Blocks that need a cluster, LibTorch's headers or a long training. These tests pay for that
# anyway, and each takes all of its page's blocks in that language.
RUN_ELSEWHERE = {
    ("docs/ray.md", "python"): "store/ray_store_cases.py",
    ("docs/ray.md", "sh"): "store/test_ray_store.py",
    ("docs/libtorch.md", "cpp"): "frameworks/test_libtorch.py",
    ("docs/libtorch.md", "sh"): "frameworks/test_libtorch.py",
    ("examples/translation/README.md", "sh"): "test_translation_example.py",
}
# Commands that build the tree under test, and so cannot run inside its tests.
RUN_BY_CI = {
    "make test": "is what runs this file",
    "make demo": "is `make setup`, which `make test` begins with, and test_demo.py's script",
    "cmake -S . -B build/package && cmake --build build/package -j 4": (
        "compiles for minutes what `make test` has in build/release, which stands in for it"
    ),
}
# What a C++ block with no `main` assumes.
FRAGMENT = """
#include <waypost/waypost.hpp>
double evaluate(const waypost::Value& saved) { return double(saved.at("step").as_int()); }
int main() {
  const std::int64_t steps = 2000;
%s
}
"""
PROJECT = """
cmake_minimum_required(VERSION 3.22)
project(manual LANGUAGES CXX)
add_executable(trainer trainer.cpp)
"""


def own_blocks(page):
    return [
        block
        for block in blocks(page)
        if block.language != "text" and (page, block.language) not in RUN_ELSEWHERE
    ]


def run_shell(block):
    lines = block.code.splitlines()
    kept = [line for line in lines if line.partition(" #")[0].strip() not in RUN_BY_CI]
    shell("\n".join(kept), Path.cwd())


def install_package():
    Path("build").mkdir()
    Path("build/package").symlink_to(ROOT / "build" / "release")
    for block in blocks("docs/cpp.md", "sh"):
        run_shell(block)


def run_cpp(block):
    """Each is built as docs/cpp.md says, against the installed package."""
    if not Path(".local").exists():
        install_package()
    source = Path(f"program-{block.line}")
    source.mkdir()
    code = block.code if "int main(" in block.code else FRAGMENT % block.code
    (source / "trainer.cpp").write_text(code)
    settings = "".join(each.code for each in blocks("docs/cpp.md", "cmake"))
    (source / "CMakeLists.txt").write_text(PROJECT + settings)
    configure = f"cmake -G Ninja -S {source} -B {source}/out -DCMAKE_PREFIX_PATH=$HOME/.local"
    shell(f"{configure}\ncmake --build {source}/out\n{source}/out/trainer", Path.cwd())


def run_block(block, given):
    if block.language == "python" and "__main__" in block.code:  # Its children must import it.
        Path("script.py").write_text(block.code)
        shell("python script.py", Path.cwd())
    elif block.language == "python":
        block.execute(given)
    elif block.language == "sh":
        run_shell(block)
    elif block.language == "cpp":
        run_cpp(block)
    elif (block.page, block.language) != ("docs/cpp.md", "cmake"):  # Which run_cpp uses.
        pytest.fail(
            f"no test runs the {block.language!r} block at {block.page}:{block.line}; tag it "
            "python, sh or cpp, or text if it is only output"
        )


def user_script():
    """The names that a fragment takes from the reader's own script."""
    given = {"__name__": __name__, "waypost": waypost, "steps": 2000}
    given["model"] = nn.ModuleDict({"body": nn.Linear(4, 4), "head": nn.Linear(4, 2)})
    given["optimizer"] = torch.optim.Adam(given["model"].parameters())
    losses = itertools.count(1)  # So the first is the best.

    def train(batch=None):
        given["optimizer"].zero_grad()
        sum(each.square().sum() for each in given["model"].parameters()).backward()
        given["optimizer"].step()

    train()
    given.update(train_one_step=train, train_one_epoch=train, evaluate=lambda *_: next(losses))
    return given


def save_demo_run(given, scored=True):
    with waypost.Run("runs/demo", keep=[Last(2), Best(3, "val_loss", "min")]) as run:
        run.track(model=given["model"], optimizer=given["optimizer"])
        for step in range(500, 2001, 500):
            given["train_one_step"]()
            run.save(step, {"val_loss": step} if scored else {})


def save_as_an_older_script(given, folder):
    Path(folder).mkdir(parents=True)
    for epoch in (1, 2, 3):
        state = {f"{name}_state_dict": given[name].state_dict() for name in ("model", "optimizer")}
        torch.save({"epoch": epoch, "val_loss": 9 - epoch, **state}, f"{folder}/epoch_{epoch}.pt")


def copy_trainer_output():
    shutil.copytree(ROOT / "tests/released/0.1/files/trainer", "out")


# Each of these sets up what its page assumes, and afterwards checks what the page did.
SCENES = {}


def scene(page):
    return lambda function: SCENES.setdefault(page, contextlib.contextmanager(function))


@scene("README.md")
def readme(given):
    given["scheduler"] = torch.optim.lr_scheduler.StepLR(given["optimizer"], 100)
    given["loader"] = torch.utils.data.DataLoader(range(400), 2, shuffle=True)
    yield
    assert steps(waypost.open("runs/demo")) == [500, 1000, 1500, 2000]


@scene("docs/batches.md")
def batches(given):
    given["dataset"] = range(1000)
    yield
    run = waypost.open("runs/demo")
    assert [each.step for each in run.checkpoints if "val_loss" in each.metrics] == [32, 64, 96]
    assert given["batches"].done and given["again"].done


@scene("docs/runs.md")
def runs(given):
    yield
    assert waypost.open("runs/demo").latest.step == 2000


@scene("docs/watching.md")
def watching(given):
    with pytest.warns(UserWarning, match="val_loss"):
        save_demo_run(given, scored=False)
    yield
    run = waypost.open("runs/demo")
    assert [each.metrics["val_loss"] for each in run.history] == [500, 1000, 1500, 2000]


@scene("docs/cpp.md")
def cpp(given):
    yield
    assert torch.load("runs/demo/best.pt")["weights"][0] == 2000


@scene("docs/files.md")
def files(given):
    copy_trainer_output()
    yield
    assert given["weights"]


@scene("docs/cli.md")
def cli(given):
    from waypost.distributed import Run

    save_demo_run(given)
    with Run("runs/sharded") as run:
        run.track(model=given["model"])
        run.save(1)
    for name in "abc":
        torch.save({"model": given["model"].state_dict()}, f"{name}.pt")
    torch.save(nn.DataParallel(given["model"]).state_dict(), "wrapped.pt")
    copy_trainer_output()
    Path("multi").mkdir()
    for suffix in ("e001", "e002"):
        torch.save(given["model"].state_dict(), f"multi/model_enc_{suffix}.pth")
    yield
    assert list(torch.load("bare.pt")) == list(given["model"].state_dict())
    last_three = [each.load()["model"]["head.bias"] for each in given["run"].checkpoints[-3:]]
    torch.testing.assert_close(given["model"].head.bias.data, sum(last_three) / 3)


@scene("docs/layouts.md")
def layouts(given):
    from lightning import Trainer
    from lightning.pytorch.demos.boring_classes import BoringModel
    from lightning.pytorch.loggers import CSVLogger

    Trainer(max_steps=1, logger=CSVLogger(".")).fit(BoringModel())
    save_as_an_older_script(given, "old/run")
    yield
    assert cli_json("ls", "lightning_logs/version_0")["layout"] == "lightning"


@scene("docs/recipes.md")
def recipes(given):
    from transformers import BertConfig, BertModel

    save_as_an_older_script(given, "old")
    save_demo_run(given)
    for checkpoint in waypost.open("runs/demo").checkpoints:
        flip(checkpoint, data_offset(checkpoint, "data/5"))  # One of Adam's moments.
    body = given["model"].body.weight.detach().clone()
    # from_pretrained takes a folder of the model's name before it would ask the hub.
    small = BertConfig(vocab_size=9, hidden_size=4, num_hidden_layers=1, num_attention_heads=1)
    BertModel(small).save_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    with pytest.warns(UserWarning, match="runs/tuned.* has the metric 'val_loss'"):
        yield
    assert [each.step for each in waypost.open("runs/moved").history] == [3, 4, 5]
    rescued = waypost.open("runs/rescued").latest.load()
    assert rescued["step"] == 2000 and rescued["model"]["head.bias"].shape == (5,)
    assert torch.equal(rescued["model"]["body.weight"], body)
    assert steps(waypost.open("runs/tuned")) == [1, 4]
    assert sorted(waypost.load("head.safetensors")) == ["head.bias", "head.weight"]


@scene("docs/transformers.md")
def transformers(given):
    yield
    assert names(Path("out")) == ["checkpoint-4", "checkpoint-6"]


@pytest.mark.filterwarnings("ignore:'set_vital'")
@pytest.mark.parametrize("page", [page for page in PAGES if own_blocks(page)])
def test_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = user_script() if page in SCENES else {"__name__": __name__}
    with SCENES.get(page, contextlib.nullcontext)(given):
        for block in own_blocks(page):
            run_block(block, given)


@pytest.mark.parametrize(("page", "language"), RUN_ELSEWHERE)
def test_the_other_blocks_are_read_by_the_test_that_is_named(page, language):
    assert blocks(page, language)
    test = Path(__file__).parent / RUN_ELSEWHERE[page, language]
    assert f'blocks("{page}", "{language}")' in test.read_text()


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    here = ROOT / page
    for link in re.findall(r"\]\((?!https?:)([^) ]+)\)", here.read_text()):
        name, _, anchor = link.partition("#")
        target = here.parent / name if name else here
        assert target.exists() and (not anchor or anchor in anchors(target)), link
