"""The relaunch script, with a stand-in for gcloud."""

import json
import os
import shlex
import subprocess
import sys

import needs
import pytest

# It takes each state and each launch's status from a script, and records every call.
GCLOUD = """
import json, pathlib, sys
file = pathlib.Path(sys.argv[0]).with_name("script.json")
script, words = json.loads(file.read_text()), sys.argv[3:]
command = next((word for word in words if word.startswith("--command=cd ripo")), None)
if words[1] == "list":
    print(script["states"].pop(0))
elif command or words[1] in ("create", "delete"):
    script["calls"].append(command or words[1])
status = script["statuses"].pop(0) if command else 0
file.write_text(json.dumps(script))
sys.exit(status)
"""
ARGUMENTS = ["--workdir=gs://bucket/run", "--config.task.instruction=Say $(this); it's \\boxed{}"]


@pytest.mark.parametrize(
    ("states", "statuses", "calls", "status"),
    [
        (
            ["", "WAITING_FOR_RESOURCES", "ACTIVE", "SUSPENDING", "SUSPENDED", "", "ACTIVE"],
            [255, 0],
            ["create", "launch", "delete", "create", "launch", "delete"],
            0,
        ),
        (["ACTIVE"] * 4, [1, 1, 1], ["launch"] * 3, 1),
    ],
)
def test_it_relaunches_after_a_preemption_but_not_for_ever(states, statuses, calls, status, tmp_path):
    for name, source in (("gcloud", GCLOUD), ("git", "")):
        (tmp_path / name).write_text(f"#!{sys.executable} -S\n{source}")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "script.json").write_text(json.dumps({"states": states, "statuses": statuses, "calls": []}))
    env = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "NAME": "n",
        "ZONE": "z",
        "TYPE": "t",
        "RUNTIME": "r",
        "PAUSE": "0",
    }
    assert (
        subprocess.run([needs.ROOT / "scripts/keep_running.sh", *ARGUMENTS], env=env, timeout=60).returncode == status
    )
    made = json.loads((tmp_path / "script.json").read_text())["calls"]
    assert ["launch" if "main.py" in call else call for call in made] == calls
    assert shlex.split(made[1].partition("main.py")[2]) == ARGUMENTS
