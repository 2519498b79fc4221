"""The gcloud route: the real launcher and worker scripts, with stand-ins for gcloud and for `launch/attempt.py`."""

import json
import os
import signal
import sys

import launchers
import needs
import pytest

# A worker's nth try ends with the nth word of `plan` as its status, once the other's has begun, or waits for SIGTERM.
ATTEMPT = """
import json, os, pathlib, signal, sys, time
world, worker = pathlib.Path(os.environ["WORLD"]), pathlib.Path.cwd().parts[-3]
signal.signal(signal.SIGTERM, lambda *_: ((world / f"saved{worker}").touch(), os._exit(75)))
secrets = [os.environ[name] for name in ("HF_TOKEN", *os.environ["PASS_ENV"].split())]
seen = [sys.argv[1:], secrets, pathlib.Path(".venv/packages").read_text().split()[0]]
with (world / f"tries{worker}").open("a+") as tries:
    tries.seek(0)
    earlier = len(tries.readlines())
    step = (world / "plan").read_text().split()[earlier]
    print("the plan says", step, flush=True)
    tries.write(json.dumps(seen) + "\\n")
while sum(file.read_text().count("\\n") > earlier for file in world.glob("tries?")) < 2:
    time.sleep(0.01)
time.sleep(120) if step == "wait" else sys.exit(int(step))
"""
ARGUMENTS = [
    "--workdir=gs://bucket/run",
    "--config=./main.py:grpo",
    "--config.task.instruction=Say $(this); it's \\boxed{}",
]
TOKEN = "hf_$private 'token"


class Cloud(launchers.World):
    def __init__(self, folder):
        super().__init__(folder)
        self.launchers = []
        self.env |= {"NAME": "n", "ZONE": "z", "TYPE": "t", "RUNTIME": "r", "PAUSE": "0", "HF_TOKEN": TOKEN}
        self.env |= {"SSH_AUTH_SOCK": str(folder / "agent"), "PASS_ENV": "JUDGE_KEY", "JUDGE_KEY": "a private key"}
        launchers.program(
            folder / "bin/gcloud", f"#!{sys.executable} -S\n{(needs.ROOT / 'tests/gcloud.py').read_text()}"
        )
        self.commit("launch/attempt.py", ATTEMPT)

    def launch(self, plan, **env):
        (self.folder / "plan").write_text(plan)
        self.launchers.append(self.start("scripts/keep_running.sh", *ARGUMENTS, **env))
        return self.launchers[-1]

    def set(self, name, text):
        """In one step, since the stand-in may be reading it."""
        (self.folder / "new").write_text(text)
        (self.folder / "new").replace(self.folder / name)

    def lines(self, name):
        file = self.folder / name
        return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []

    def calls(self, *verbs):
        return [call for call in self.lines("calls") if call[0] in verbs]

    def wait_until_training(self, tries=1):
        launchers.wait_for(lambda: len(self.lines("tries0")) == len(self.lines("tries1")) == tries)
        launchers.wait_for(lambda: " status " in "".join(self.calls("ssh")[-1]))

    def has_slice(self):
        return (self.folder / "state").exists()


@pytest.fixture
def cloud(tmp_path):
    yield (cloud := Cloud(tmp_path))
    for process in cloud.launchers:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
    if cloud.has_slice():
        cloud.run("gcloud", "compute", "tpus", "queued-resources", "delete")


def ended(process):
    output = process.communicate(timeout=60)[0]
    return process.returncode, output


def test_a_run_outlasts_its_launcher_a_preemption_and_a_failure_with_the_same_versions(cloud):
    first = cloud.launch("wait wait 75 0")
    cloud.wait_until_training()
    assert ended(cloud.launch("wait wait 75 0"))[0] == 2  # a second launcher is refused
    os.killpg(first.pid, signal.SIGKILL)
    first.wait()
    (secrets,) = (file for file in cloud.folder.rglob("secrets.env") if "slice" not in file.parts)
    assert secrets.is_relative_to(cloud.folder / ".cache") and secrets.parent.stat().st_mode & 0o077 == 0

    (cloud.folder / "newest").write_text("2")
    cloud.commit("launch/attempt.py", "raise SystemExit(78)")
    second = cloud.launch("wait wait 75 0")
    cloud.wait_until_training(tries=2)
    assert (cloud.folder / "saved0").exists()
    assert (cloud.folder / "slice/0/ripo-launch/secrets.env").stat().st_mode & 0o077 == 0
    (count := cloud.folder / "bucket/run/launch/failures/0_2_survivor").parent.mkdir()
    count.touch()
    cloud.set("fail-create", "4")
    cloud.set("state", "SUSPENDED")

    status, output = ended(second)
    assert status == 0, output
    assert [call[0] for call in cloud.calls("create", "delete")] == ["create", "delete", *["create"] * 5, "delete"]
    assert not count.exists() and not secrets.exists() and "the plan says 0" in output
    assert all(f"--{call[0]}-flag=-oConnectTimeout=15" in call for call in cloud.calls("ssh", "scp"))
    assert all("--spot" in call for call in cloud.calls("create"))
    seen = [ARGUMENTS, [TOKEN, "a private key"], "jax==1"]
    assert cloud.lines("tries1") == [seen] * 4  # though it got each launch twice
    for text in (output, *((cloud.folder / name).read_text() for name in ("calls", "startup-script"))):
        assert "private" not in text
    assert b"private" not in (cloud.folder / "bucket/run/launch/code.tar").read_bytes()


@pytest.mark.parametrize(
    ("fault", "plan", "tries"), [("fail-scp", "", 0), ("no-index", "", 0), ("none", "78", 1), ("none", "1 1 1", 3)]
)
def test_giving_up_deletes_the_slice(fault, plan, tries, cloud):
    (cloud.folder / fault).write_text("9")
    (cloud.folder / "fail-delete").write_text("1")
    status, output = ended(cloud.launch(plan, SPOT="0"))
    assert status == 1 and ("too often" if plan == "78" else "three times") in output
    assert not tries or f"the plan says {plan.split()[-1]}" in output
    assert len(cloud.lines("tries1")) == tries and not cloud.has_slice()
    assert ["--spot" in call for call in cloud.calls("create")] == [False]


def test_a_silent_slice_is_replaced_and_faults_before_steady_running_are_forgotten(cloud):
    process = cloud.launch("1 1 wait 0", STEADY="0")
    cloud.wait_until_training(tries=3)
    polls = len(cloud.calls("ssh"))
    launchers.wait_for(lambda: len(cloud.calls("ssh")) > polls)
    cloud.set("fail-list", "2")  # no answer is not "no slice"
    cloud.set("fail-ssh", "5")
    status, output = ended(process)
    assert status == 0 and "cannot be found out" in output
    assert [call[0] for call in cloud.calls("create", "delete")] == ["create", "delete"] * 2


def test_once_launched_a_run_is_given_up_only_after_three_slices_that_it_cannot_get_onto(cloud):
    process = cloud.launch("wait")
    cloud.wait_until_training()
    cloud.set("fail-scp", "99")
    os.kill(int((cloud.folder / "slice/0/ripo-launch/pid").read_text()), signal.SIGTERM)
    status, output = ended(process)
    assert status == 1 and "three slices" in output
    assert [call[0] for call in cloud.calls("create", "delete")] == ["create", "delete"] * 3
    assert (cloud.folder / "saved1").exists()


def test_a_closed_terminal_ends_nothing_and_ctrl_c_saves_and_deletes(cloud):
    default = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell cannot trap what it inherits ignored
    process = cloud.launch("wait")
    signal.signal(signal.SIGINT, default)
    cloud.wait_until_training()
    process.stdout.close()
    os.killpg(process.pid, signal.SIGHUP)
    polls = len(cloud.calls("ssh"))
    launchers.wait_for(lambda: len(cloud.calls("ssh")) > polls + 1)
    assert not (cloud.folder / "saved0").exists()

    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(60) == 130
    assert (cloud.folder / "saved0").exists() and (cloud.folder / "saved1").exists() and not cloud.has_slice()


def test_a_new_run_whose_slice_cannot_be_created_ends_at_once(cloud):
    cloud.set("fail-create", "9")
    assert ended(cloud.launch(""))[0] == 1 and len(cloud.calls("create")) == 3


def test_nothing_is_created_without_a_bucket_a_config_and_the_secrets(cloud):
    (cloud.checkout / "mine.py").touch()
    result = cloud.run("scripts/keep_running.sh", "--workdir=gs://bucket/run", "--config=mine.py:grpo")
    assert result.returncode == 2 and "mine.py is not in the run's pinned code" in result.stdout
    for names in ("UNSET", "JUDGE_KEY=private"):
        status, output = ended(cloud.launch("", PASS_ENV=names))
        assert status == 2 and "PASS_ENV" in output and "private" not in output
    assert cloud.run("scripts/keep_running.sh", "--workdir=runs/first").returncode == 2
    (cloud.folder / "fail-cp").write_text("1")
    assert ended(cloud.launch(""))[0] == 1
    assert not cloud.calls("create")


def test_an_abandoned_slice_is_spared_by_launchers_that_cannot_claim_it_and_deletes_itself_when_idle(cloud):
    process = cloud.launch("wait")
    cloud.wait_until_training()
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()

    cloud.set("fail-scp", "3")
    status, output = ended(cloud.launch("wait"))
    assert status == 1 and "left as it is" in output
    other = cloud.run("scripts/keep_running.sh", "check", "--workdir=gs://bucket/check")
    assert other.returncode == 2 and "is running gs://bucket/run." in other.stdout
    assert not cloud.calls("delete") and not (cloud.folder / "saved0").exists()

    # Minutes pass at once. Until the 40th, pgrep sees the worker's session; after it, none.
    session = os.getsid(int((cloud.folder / "slice/0/ripo-launch/pid").read_text()))
    clock = f"""sleep() {{ echo $((++minutes)) >"$WORLD/minutes"; ((minutes < 99)); }}
    pgrep() {{ ((minutes <= 40)) && command pgrep --session {session} "$@"; }}"""
    cloud.run("bash", "-c", f'{clock}\nsource "$WORLD/startup-script"; wait', NAME="", ZONE="")
    assert (cloud.folder / "minutes").read_text() == "70\n"
    assert cloud.calls("delete")[0][5:8] == ["n", "--zone=z", "--force"] and not cloud.has_slice()
