"""Every code block of the README and the docs runs as written, page by page, in an empty folder."""

import contextlib
import re
import sys
from pathlib import Path

import pytest
import torch

import waypost
from support import ROOT, steps
from support.manual import PAGES, blocks, shell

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
# The warnings that a page says its script gets.
WARNINGS = {
    "docs/divergence.md": "training has diverged",
    "docs/watching.md": "has the metric 'val_loss'",
}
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
    (source / "trainer.cpp").write_text(block.code)
    settings = "".join(each.code for each in blocks("docs/cpp.md", "cmake"))
    (source / "CMakeLists.txt").write_text(PROJECT + settings)
    configure = f"cmake -G Ninja -S {source} -B {source}/out -DCMAKE_PREFIX_PATH=$HOME/.local"
    shell(f"{configure}\ncmake --build {source}/out\n{source}/out/trainer", Path.cwd())


def run_block(block, names):
    if block.language == "python" and "__main__" in block.code:  # Its children must import it.
        Path("script.py").write_text(block.code)
        shell("python script.py", Path.cwd())
    elif block.language == "python":
        if named := re.match(r"# (\w+\.py)\n", block.code):  # A later command runs it by that name.
            Path(named[1]).write_text(block.code)
        block.execute(names)
    elif block.language == "sh":
        run_shell(block)
    elif block.language == "cpp":
        run_cpp(block)
    elif (block.page, block.language) != ("docs/cpp.md", "cmake"):  # Which run_cpp uses.
        pytest.fail(
            f"no test runs the {block.language!r} block at {block.page}:{block.line}; tag it "
            "python, sh or cpp, or text if it is only output"
        )


def check_readme(names):
    assert steps(waypost.open("runs/demo")) == [75, 80]


def check_moving(names):
    assert steps(waypost.open("out")) == [20, 40] and steps(waypost.open("runs/moved")) == [500]


def check_resuming(names):
    assert steps(waypost.open("runs/demo")) == [10, 20, 30, 40]
    assert torch.equal(names["model"].body.weight, torch.load("weights.pt")["body.weight"])


def check_lora(names):
    assert names["saved"]["model"] and all("lora" in key for key in names["saved"]["model"])
    assert Path("adapter/adapter_model.safetensors").exists()


def check_watching(names):
    run = waypost.open("runs/demo")
    assert all("val_loss" in each.metrics for each in run.history) and steps(run) == [100, 300]


def check_sweeps(names):
    assert [each.slim for each in waypost.open("sweep/lr=0.1").checkpoints] == [True, False]


def check_cpp(names):
    assert torch.load("runs/demo/best.pt")["weights"][0] == 2000


def check_transformers(names):
    assert sorted(map(str, Path("out").glob("check*"))) == ["out/checkpoint-4", "out/checkpoint-6"]


# What a page's text says that its blocks have done. Each gets the names that they defined.
CHECKS = {
    "README.md": check_readme,
    "docs/cpp.md": check_cpp,
    "docs/lora.md": check_lora,
    "docs/moving.md": check_moving,
    "docs/resuming.md": check_resuming,
    "docs/sweeps.md": check_sweeps,
    "docs/transformers.md": check_transformers,
    "docs/watching.md": check_watching,
}


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """Accelerate keeps a page's settings for the whole process."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


@pytest.mark.filterwarnings("ignore:'set_vital'")
@pytest.mark.parametrize("page", [page for page in PAGES if own_blocks(page)])
def test_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": __name__}
    warning = WARNINGS.get(page)
    with pytest.warns(UserWarning, match=warning) if warning else contextlib.nullcontext():
        for block in own_blocks(page):
            run_block(block, names)
    if page in CHECKS:
        CHECKS[page](names)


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


@pytest.mark.parametrize("page", [page for page in PAGES if page.startswith("docs/")])
def test_the_readme_lists_every_page(page):
    assert f"]({page})" in (ROOT / "README.md").read_text()


def test_the_reference_has_every_public_name():
    listed = re.findall(r"^::: waypost\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(waypost.__all__)
