"""Kills a training run in the middle of a save, resumes it, and shows that nothing differs."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import waypost

TRAIN = [sys.executable, str(Path(__file__).with_name("train_digits.py"))]


def say(text: str) -> None:
    print(f"\n== {text}", flush=True)


def half_written(folder: Path) -> list[Path]:
    return list(folder.glob(".step-*"))


def kill_in_mid_save(folder: Path) -> Path:
    """Returns the half-written file."""
    with subprocess.Popen([*TRAIN, folder]) as trainer:
        while trainer.poll() is None:
            time.sleep(0.001)
            if not any(path.name >= ".step-00000125" for path in half_written(folder)):
                continue
            # Stopped first, to be sure that the save does not finish before the kill lands.
            trainer.send_signal(signal.SIGSTOP)
            os.waitid(os.P_PID, trainer.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            if caught := [path for path in half_written(folder) if path.name >= ".step-00000125"]:
                trainer.kill()
                return max(caught)
            trainer.send_signal(signal.SIGCONT)
    sys.exit("The run ended before it could be killed in a save.")


def main() -> None:
    root = Path(tempfile.mkdtemp(prefix="waypost-demo-"))
    straight, killed = root / "straight", root / "killed"

    say("1. Train without interruption, for comparison")
    subprocess.run([*TRAIN, straight], check=True)

    say("2. Train again, and send SIGKILL in the middle of a save")
    remains = kill_in_mid_save(killed)
    print(f"\nKilled while it was writing {remains.name.split('.')[1]}.pt.")

    say("3. Run the same command again")
    subprocess.run([*TRAIN, killed], check=True)

    say("4. Compare the final weights, read with plain torch.load")
    ours, theirs = (torch.load(folder / "latest.pt")["model"] for folder in (killed, straight))
    if different := [name for name in theirs if not torch.equal(ours[name], theirs[name])]:
        sys.exit(f"These differ: {different}")
    print(f"All {len(theirs)} tensors are equal, bit for bit.")
    assert all(waypost.verify(each).ok for each in waypost.open(killed).checkpoints)
    shutil.rmtree(straight)

    say(f"5. waypost ls {killed}")
    subprocess.run([Path(sys.executable).with_name("waypost"), "ls", killed], check=True)


if __name__ == "__main__":
    main()
