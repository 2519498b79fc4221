"""What the launchers share, and the shell in their files. `make check-launchers` checks their schemas."""

import json
import os
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import bucket
import launchers
import needs
import processes
import pytest
import tiny
import yaml

RESTART = 75
GIVE_UP = 78


@pytest.fixture
def world(tmp_path):
    return launchers.World(tmp_path)


def command(workdir, change="pass"):
    """`launch/attempt.py`, after a change to its constants."""
    code = f"import sys; sys.path.insert(0, 'launch'); import attempt; {change}; sys.exit(attempt.main())"
    return sys.executable, "-c", code, f"--workdir={workdir}"


def attempt(world, do, workdir=None, **env):
    no_pauses = "attempt.PAUSE_SECONDS = [0] * len(attempt.PAUSE_SECONDS)"
    return world.run(*command(workdir or world.folder / "run", no_pauses), DO=do, **env)


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def at_gate(world, *words, status=1):
    """A host whose command is running, and ends once the returned file is written."""
    os.mkfifo(gate := world.folder / f"gate{len(list(world.folder.glob('gate*')))}")
    host = world.start(*words, DO=f"read:{gate} exit:{status}")
    host.stdout.readline()
    return host, gate


def given(output):
    return json.loads(next(line for line in output.splitlines() if line.startswith("{")))


def test_a_run_keeps_its_code_and_packages_until_its_pin_is_deleted(world):
    file = world.folder / "run/launch/code.tar"

    def pin():
        result = world.run("launch/pin.sh", world.folder / "run", "tpu")
        assert result.returncode == 0, result.stdout
        with tarfile.open(file) as tar:
            return result.stdout, *(tar.extractfile(name).read() for name in ("./main.py", "./requirements.lock"))

    (world.checkout / "untracked.env").write_text("a secret")
    said, code, packages = pin()
    assert "not in it:\n?? untracked.env" in said
    assert packages.startswith(b"jax==1") and b"--extra=wandb --extra=tpu" in packages
    assert b"a secret" not in file.read_bytes()

    (world.folder / "newest").write_text("2")
    world.commit("main.py", "newer")
    said, *kept = pin()
    assert kept == [code, packages] and f"delete {file}" in said
    assert world.run("launch/pin.sh", world.folder / "run", "cuda").returncode == 1

    file.unlink()
    _, code, packages = pin()
    assert code == b"newer" and packages.startswith(b"jax==2")


def test_a_new_run_gets_three_tries_and_only_failures_since_the_last_checkpoint_count(world):
    tries = ["exit:1", "exit:124", "exit:1", "save:9 exit:1", "save:10 exit:143"]
    assert [attempt(world, do).returncode for do in tries] == [RESTART, RESTART, GIVE_UP, RESTART, RESTART]


@pytest.mark.parametrize(("saved", "status", "last"), [("grpo/", 1, 8), ("", 124, 3)])
def test_what_has_trained_gets_eight_tries_unless_it_stalls(saved, status, last, world):
    touch(world.folder / "run", f"{saved}checkpoints/7/commit_success.txt", f"launch/failures/7_{last - 2}_earlier")
    assert [attempt(world, f"exit:{status}").returncode for _ in range(2)] == [RESTART, GIVE_UP]


def test_sigterm_ends_the_pause_between_tries(world):
    touch(world.folder / "run", "checkpoints/7/commit_success.txt", "launch/failures/7_6_earlier")
    process = world.start(*command(world.folder / "run"), DO="exit:1")
    launchers.wait_for(lambda: any("Waiting 1800 s" in log.read_text() for log in world.folder.glob("run/*/logs/*")))
    assert process.poll() is None
    process.terminate()
    assert process.wait(60) == RESTART


def test_hosts_that_fail_together_count_once(world):
    for host, gate in [at_gate(world, *command(world.folder / "run")) for _ in range(3)]:
        gate.write_text("")
        assert "failure 1 of 3" in host.communicate(timeout=60)[0]


@pytest.mark.parametrize(("order", "counted"), [(["stop", "fail"], 0), (["fail", "stop"], 1)])
def test_a_stopped_host_excuses_a_failure_that_follows_but_none_before(order, counted, world):
    hosts = [at_gate(world, *command(world.folder / "run")) for _ in order]
    for event, (host, gate) in zip(order, hosts, strict=True):
        host.terminate() if event == "stop" else gate.write_text("")
        assert host.wait(60) == RESTART
    assert f"failure {counted + 1} of 3" in attempt(world, "exit:1").stdout


def test_a_failure_is_counted_once_the_folder_is_back(world):
    host, gate = at_gate(world, *command(world.folder / "run", "attempt.PAUSE_SECONDS = [0.1] * 600"))
    (failures := world.folder / "run/launch/failures").rmdir()
    failures.touch()
    gate.write_text("")
    assert "could not be counted" in host.stdout.readline()
    failures.unlink()
    failures.mkdir(exist_ok=True)
    assert "failure 1 of 3" in host.communicate(timeout=60)[0] and host.returncode == RESTART


def test_the_log_is_copied_while_the_command_runs(world):
    host, gate = at_gate(world, *command(world.folder / "run", "attempt.UPLOAD_SECONDS = 0.05"), status=0)
    (log,) = (world.folder / "run/launch/logs").iterdir()
    try:
        launchers.wait_for(lambda: "arguments" in log.read_text())
    finally:
        gate.write_text("")
    assert host.wait(60) == 0


def test_the_command_finds_bubblewrap_and_its_named_secrets_are_hidden(world):
    world.commit("main.py", "import os\nprint(os.environ['PATH'].split(':')[0], os.environ['B'], os.environ['C'])")
    result = attempt(world, "", PASS_ENV="A B C", A="s3cret", B="s3cret-longer", C="line one\nline two\n")
    assert result.stdout.split() == [str(Path(sys.executable).parent), "<B>", "<C>", "<C>"]


@pytest.mark.slow
def test_the_real_command_evaluates_in_a_folder_that_holds_only_the_launchers_records(settings, tmp_path):
    config = settings(task__eval=str(tmp_path / "problems.jsonl"), eval__samples=1, rollout__max_new_tokens=2)
    words = "eval", processes.config_flag(config, tmp_path), f"--workdir={tmp_path / 'new'}"
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "TMPDIR": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, needs.ROOT / "launch/attempt.py", *words], env=env, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert [row["step"] for row in tiny.rows(tmp_path / "new/eval.jsonl")] == [0]
    assert [log.read_text() for log in (tmp_path / "new/launch/logs").iterdir()] == [result.stdout]


def test_a_bucket_gets_the_count_and_the_log_without_secrets(world):
    server = bucket.Bucket()
    try:
        server.put("run/checkpoints/7/commit_success.txt", b"")
        server.put("run/launch/failures/7_7_earlier", b"")
        env = server.environment() | {"HF_TOKEN": "hf_private", "WANDB_API_KEY": ""}
        result = attempt(world, "exit:1", f"gs://{bucket.NAME}/run/", **env)
    finally:
        server.shutdown()
    assert result.returncode == GIVE_UP, result.stdout
    (log,) = (data.decode() for name, (_, data) in server.objects.items() if name.startswith("run/launch/logs/"))
    assert given(log)["secrets"] == given(result.stdout)["secrets"] == ["<HF_TOKEN>", None]
    assert "failure 8 of 8" in log


def test_sigterm_reaches_the_command_after_the_terminal_has_closed(world):
    process = world.start(sys.executable, "launch/attempt.py", f"--workdir={world.folder}/run", DO="wait")
    process.stdout.readline()
    process.stdout.close()
    process.send_signal(signal.SIGHUP)
    process.terminate()
    assert process.wait(60) == RESTART
    (log,) = (world.folder / "run/launch/logs").iterdir()
    assert "saved\nStopped on request" in log.read_text()


@pytest.mark.parametrize(
    ("name", "peers"), [("tpu", []), ("gpu", ["--coordinator=first:8476", "--processes=2", "--process-id=1"])]
)
def test_a_skypilot_task_installs_the_pin_and_asks_for_restarts(name, peers, world):
    task = yaml.safe_load((needs.ROOT / f"launch/skypilot_{name}.yaml").read_text())
    workdir = str(world.folder / "run")
    world.run("launch/pin.sh", workdir, "cpu")
    for target, source in task["file_mounts"].items():
        world.run("cp", source.replace("${WORKDIR}", workdir), target.replace("~", str(world.folder)))
    env = task["secrets"] | {"WORKDIR": workdir, "HF_TOKEN": "hf_private", "DO": "exit:124"}
    env |= {"ARGS": "--config=c '--config.task.instruction=Say $(this) * \\boxed{}'"}
    env |= {"SKYPILOT_NODE_IPS": "first\nsecond", "SKYPILOT_NUM_NODES": "2", "SKYPILOT_NODE_RANK": "1"}

    assert world.run("bash", "-c", task["setup"], **env).returncode == 0
    assert (world.folder / "ripo/.venv/packages").read_text().startswith("jax==1")
    assert (world.folder / "ripo/.venv/bin/bwrap").exists()
    result = world.run("bash", "-c", task["run"], **env)
    assert result.returncode in task["resources"]["job_recovery"]["recover_on_exit_codes"]
    arguments = ["--config=c", "--config.task.instruction=Say $(this) * \\boxed{}", f"--workdir={workdir}", *peers]
    assert given(result.stdout) == {"arguments": arguments, "secrets": ["<HF_TOKEN>", None]}

    (world.folder / "no-index").touch()
    assert world.run("bash", "-c", task["setup"], **env).returncode != 0


def test_the_jobset_restarts_on_the_status_of_its_image(world):
    jobset = yaml.safe_load((needs.ROOT / "launch/jobset.yaml").read_text())
    job = jobset["spec"]["replicatedJobs"][0]["template"]["spec"]
    recipe = dict(line.partition(" ")[::2] for line in (needs.ROOT / "launch/Dockerfile").read_text().splitlines())
    world.run("launch/pin.sh", world.folder / "run", "tpu")
    (image := world.folder / "image").mkdir()
    world.run("tar", "-xf", world.folder / "run/launch/code.tar", cwd=image)
    assert world.run("sh", "-c", recipe["RUN"], cwd=image).returncode == 0

    arguments = [word.replace("gs://", f"{world.folder}/") for word in job["template"]["spec"]["containers"][0]["args"]]
    result = world.run(*json.loads(recipe["ENTRYPOINT"]), *arguments, cwd=image, DO="exit:124")
    assert given(result.stdout)["arguments"] == arguments
    assert job["podFailurePolicy"]["rules"][-1]["onExitCodes"] == {"operator": "In", "values": [result.returncode]}
    (rule,) = jobset["spec"]["failurePolicy"]["rules"]
    assert (rule["onJobFailureReasons"], rule["action"]) == (["PodFailurePolicy"], "RestartJobSetAndIgnoreMaxRestarts")


def test_slurm_is_asked_for_cpus_memory_a_warning_and_requeueing():
    header = (needs.ROOT / "launch/slurm.sbatch").read_text().partition("\n\n")[0]  # sbatch reads up to a command
    options = {line.removeprefix("#SBATCH ") for line in header.splitlines()}
    assert options >= {"--gpus-per-node=8", "--cpus-per-task=32", "--mem=0", "--signal=TERM@300", "--requeue"}


@pytest.mark.parametrize(("status", "requeued"), [(0, False), (RESTART, True), (GIVE_UP, False)])
def test_slurm_tasks_get_the_cpus_and_the_job_is_requeued_on_request(status, requeued, world):
    launchers.program(world.folder / "bin/srun", f'#!/bin/sh\necho srun "$@"\nexit {status}')
    launchers.program(world.folder / "bin/scontrol", '#!/bin/sh\necho scontrol "$@"')
    result = world.run("bash", "launch/slurm.sbatch", "--workdir=w", SLURM_CPUS_PER_TASK="32", SLURM_JOB_ID="5")
    srun, *others = result.stdout.splitlines()
    assert srun.startswith("srun --cpus-per-task=32 ") and srun.endswith("launch/attempt.py --workdir=w")
    assert (result.returncode, others) == (status, ["scontrol requeue 5"] * requeued)
