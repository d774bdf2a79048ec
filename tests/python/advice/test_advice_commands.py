"""The advice of the command line, and commands in messages, work when they are followed once."""

import os
import re

import pytest
import safetensors.torch
import torch

import waypost
from support import assert_same, cli, cli_json, data_offset, flip, save_losses, steps
from support.advice import error_of, paste, warning_of
from waypost import Best, Last, Run


def refusal(advice, *args, status=2):
    message = cli_json(*args, status=status)["error"]
    assert re.search(advice, message), message
    return message


@pytest.mark.parametrize("name", ["my run", "Ann's $run", "tab\tand\\'", os.fsdecode(b"caf\xe9")])
def test_the_command_that_repairs_a_journal_can_be_pasted(tmp_path, name):
    folder = tmp_path / name
    with Run(folder, keep=[Last(1), Best(1, "loss", "min")]) as run:
        save_losses(run, [1])
        run.report(1, {"loss": 0.125})
    journal = folder / ".waypost" / "journal"
    flip(journal, journal.read_bytes().index(b"0.125") + 2)
    command = warning_of("then run: ", lambda: waypost.open(folder).best).partition("run: ")[2]
    assert command in cli("ls", folder).stdout
    assert command in cli("verify", folder, status=1).stdout
    paste(command)
    cli("verify", folder)


def test_an_existing_output_is_replaced_with_the_flag_that_is_named(path, tmp_path):
    torch.save({"w": torch.ones(1)}, path)
    (out := tmp_path / "out.pt").write_text("old")
    cli("convert", path, out, re.search(r"--\w+", refusal("pass --", "convert", path, out))[0])
    assert_same(torch.load(out), torch.load(path))


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_no_flag_is_advised_for_an_output_that_it_would_not_replace(path, tmp_path, make):
    torch.save({"w": torch.ones(1)}, path)
    make(out := tmp_path / "out.pt")
    assert "--force" not in refusal("choose another name$", "convert", path, out)
    cli("convert", path, tmp_path / "another.pt")


NO_SAFETENSORS = {
    "sparse": {"w": torch.eye(2).to_sparse()},
    "one name twice": {"a.b": torch.ones(1), "a": {"b": torch.zeros(1)}},
    "no tensor": {"step": 1},
    "a dtype": {"w": torch.ones(1, dtype=torch.complex128)},
    "the reserved name": {"__metadata__": torch.ones(1)},
}


@pytest.mark.parametrize("case", NO_SAFETENSORS)
def test_what_safetensors_cannot_hold_is_converted_under_the_advised_name(path, tmp_path, case):
    torch.save(NO_SAFETENSORS[case], path)
    message = refusal("use a '.*' name", "convert", path, tmp_path / "out.safetensors")
    cli("convert", path, out := tmp_path / f"out{re.search('use a .(.*). name', message)[1]}")
    assert torch.load(out).keys() == NO_SAFETENSORS[case].keys()


@pytest.mark.parametrize("value", [torch.ones(1), {"model": {"w": torch.ones(1)}}])
def test_what_safetensors_cannot_hold_is_saved_under_the_advised_name(tmp_path, path, value):
    error_of(ValueError, "use a '.pt' name", waypost.save, value, tmp_path / "out.safetensors")
    waypost.save(value, path)
    assert_same(waypost.load(path), value)


def test_each_dtype_that_is_offered_is_taken(path, tmp_path):
    torch.save({"w": torch.ones(2)}, path)
    message = refusal("choose from", "convert", path, tmp_path / "out.pt", "--dtype", "int8")
    for name in message.partition("choose from ")[2].split(", "):
        cli("convert", path, tmp_path / f"{name}.pt", "--dtype", name)
        if hasattr(torch, name) or torch.__version__ >= "2.16":  # Older ones lack some dtypes.
            assert torch.load(tmp_path / f"{name}.pt")["w"].dtype == getattr(torch, name)


def test_show_lists_the_prefix_that_can_be_stripped(path, tmp_path):
    torch.save({"module.w": torch.ones(1)}, path)
    arguments = ("convert", path, tmp_path / "out.pt", "--strip-prefix")
    command = re.search("'(waypost .*?)'", refusal("lists the keys", *arguments, "net."))[1]
    cli(*arguments, re.search(r"(\w+\.)w\b", paste(f"{command} '{path}'"))[1])
    assert list(torch.load(tmp_path / "out.pt")) == ["w"]


def test_a_pickled_modules_prefix_is_stripped_for_safetensors(path, tmp_path):
    torch.save(torch.nn.ModuleDict({"module": torch.nn.Linear(1, 1)}), path)
    option = ("--strip-prefix", "module.")
    refusal("only for safetensors", "convert", path, tmp_path / "out.pt", *option)
    cli("convert", path, out := tmp_path / "out.safetensors", *option)
    assert sorted(waypost.load(out)) == ["bias", "weight"]


def test_a_part_without_huge_views_is_chosen_as_advised(path, tmp_path):
    torch.save({"huge": torch.ones(1).expand(10**12), "model": {"w": torch.ones(1)}}, path)
    arguments = ("convert", path, tmp_path / "out.safetensors")
    cli(*arguments, re.search(r"--\w+", refusal("views expand", *arguments))[0], "model")
    assert list(waypost.load(tmp_path / "out.safetensors")) == ["w"]


@pytest.mark.parametrize("caller", ["convert", "resume"])
def test_a_file_whose_tensors_another_tool_changed_is_mended_as_shown(tmp_path, run, caller):
    path, model = tmp_path / "model.safetensors", torch.nn.Linear(1, 1)
    waypost.save({"other": torch.ones(2)}, path)
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    safetensors.torch.save_file(model.state_dict(), path, metadata)
    run.track(model=torch.nn.Linear(1, 1))
    if caller == "convert":
        message = refusal("another tool", "convert", path, tmp_path / "out.pt", status=1)
    else:
        message = error_of(waypost.DamagedError, "another tool", run.resume, init=path)
    eval(re.search(r"waypost\.save\(.*?, path\)", message)[0])
    cli("convert", path, tmp_path / "out.pt")
    run.resume(init=path)
    assert_same(dict(run.save(1).wait().load()["model"]), dict(model.state_dict()))


@pytest.mark.parametrize("command", ["show", "diff"])
def test_a_key_that_a_refusal_lists_is_taken(path, command):
    torch.save({"model": {"encoder": torch.ones(1)}}, path)
    arguments = (command, *[path] * (1 + (command == "diff")), "--key")
    parent, key = re.findall("'(.*?)'", refusal("has no entry", *arguments, "model.net"))[-2:]
    assert cli(*arguments, f"{parent}.{key}").stdout


def test_folded_entries_are_listed_with_the_flag_that_is_named(path):
    torch.save({"layers": [torch.ones(1) for _ in range(200)]}, path)
    flag = re.search(r"folded; (--\w+)", cli("show", path).stdout)[1]
    assert "199" in cli("show", path, flag).stdout


def test_pin_takes_each_choice_that_it_offers(folder):
    with Run(folder, keep=[Last(2), Best(1, "loss", "min")]) as run:
        save_losses(run, [1, 2, 3])
    for wrong in ([], ["newest"]):
        refusal("a step, 'best' or 'latest'", "pin", folder, *wrong)
    assert [cli_json("pin", folder, each)["step"] for each in ("best", 2, "latest")] == [1, 2, 3]
    refusal("expected a checkpoint, or a run and a step", "unpin", folder / "2")
    assert not cli_json("unpin", folder / "step-00000002.pt")["pinned"]


def test_pin_takes_a_step_where_there_is_no_best(run):
    save_losses(run, [1, 2])
    refusal("name a step, or add one to keep in the program", "pin", run.path, "best")
    for step in refusal("newest steps", "pin", run.path, 9).partition("are ")[2].split(", "):
        assert cli_json("pin", run.path, step)["pinned"]


def test_prune_retires_once_the_metric_is_reported(folder):
    with Run(folder, keep=Best(1, "score", "max")) as run:
        warning_of("none is retired", save_losses, run, [1, 2, 3])
    assert "report it, or correct the rule" in cli("prune", folder).stdout
    for step in (1, 2, 3):
        waypost.open(folder).report(step, {"score": -step})
    cli("prune", folder)
    assert steps(waypost.open(folder)) == [1, 3]


def test_the_help_that_a_wrong_call_points_to_has_examples():
    assert "Examples" in cli("show", refusal("see --help", "show").split()[-1]).stdout
    command = re.search("Run '(.*)' for examples", cli("--help").stdout)[1]
    assert "Examples" in paste(command.replace("COMMAND", "prune"))


def test_an_existing_output_stays_when_another_name_is_chosen(path, tmp_path):
    torch.save({"w": torch.ones(1)}, path)
    refusal("choose another name, or", "convert", path, path)
    cli("convert", path, tmp_path / "another.pt")
    assert_same(torch.load(tmp_path / "another.pt"), torch.load(path))


def test_average_takes_each_choice_that_it_offers(tmp_path, path):
    ranked, unranked, plain = (tmp_path / name for name in ("ranked", "unranked", "plain"))
    for folder, keep in ((ranked, [Last(2), Best(1, "loss", "min")]), (unranked, None)):
        with Run(folder, keep=keep) as run:
            run.track(model=torch.nn.Linear(1, 1))
            save_losses(run, [1, 2])
    for name in ("a/model.pt", "b/model.pt"):
        waypost.save({"w": torch.ones(1)}, plain / name)
    for wrong, advice, right in [
        ([ranked], "with --best N", [ranked, "--best", 2]),
        ([ranked, "--last", 0], "at least one", [ranked, "--last", 1]),
        ([ranked, "--best", 1, "--last", 1], "either --best or --last", [ranked, "--best", 1]),
        ([ranked, unranked, "--last", 1], "the folder of one run", [unranked, "--last", 1]),
        ([unranked, "--best", 2], "or name the files", list(unranked.glob("step-*"))),
        ([plain, "--last", 2], "name the files instead", list(plain.glob("*/*"))),
        (
            [ranked, "--last", 2, "--keep-rest"],
            "name the part to average, such as 'model'",
            [ranked, "--last", 2, "--keep-rest", "--key", "model"],
        ),
    ]:
        refusal(advice, "average", *wrong, "-fo", path)
        assert cli_json("average", *right, "-fo", path)["averaged"] > 0


def test_ls_ranks_and_lists_all_metrics_with_the_flags_that_it_names(folder, tmp_path):
    for epoch, loss in ((1, 0.25), (2, 0.5)):
        waypost.save({"epoch": epoch, "loss": loss}, tmp_path / "plain" / f"epoch_{epoch}.pt")
    hint = re.search(
        "to rank them, give (--\\w+) and (--\\w+)", cli("ls", tmp_path / "plain").stdout
    )
    arguments = ("ls", tmp_path / "plain", hint[1], "loss")
    refusal("give both --metric NAME and --mode min or max", *arguments)
    best = [cli_json(*arguments, hint[2], mode)["best"] for mode in ("min", "max")]
    assert best == ["epoch_1.pt", "epoch_2.pt"]

    with Run(folder) as run:
        run.save(1, metrics := {f"m{index}": index for index in range(20)})
    assert "more metrics; see --json" in cli("ls", folder).stdout
    assert cli_json("ls", folder)["checkpoints"][0]["metrics"] == metrics


def test_verify_lists_every_problem_with_the_flag_that_it_names(path):
    torch.save([torch.ones(1) for _ in range(30)], path)
    for index in range(30):
        flip(path, data_offset(path, f"data/{index}"))
    assert "more; see --json" in cli("verify", path, status=1).stdout
    assert len(cli_json("verify", path, status=1)["files"][0]["problems"]) == 30


def test_pin_takes_a_checkpoints_path_alone(run):
    path = run.save(1).wait().path
    refusal("or a checkpoint's path alone", "pin", run.path, path.name)
    assert cli_json("pin", path)["pinned"]


def test_prune_retires_once_the_rule_is_corrected(folder):
    with Run(folder, keep=Best(1, "score", "max")) as run:
        warning_of("none is retired", save_losses, run, [1, 2, 3])
    assert "or correct the rule" in cli("prune", folder).stdout
    Run(folder, keep=Best(1, "loss", "min")).close()
    cli("prune", folder)
    assert steps(waypost.open(folder)) == [1, 3]
