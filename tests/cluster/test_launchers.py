"""The installed command under each launcher, started as a user starts it."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster.harness import BIN, PATIENCE, assert_same_stage, free_port

SLURM_SCRIPT = Path(__file__).parents[2] / "scripts" / "train.slurm"
# SLURM's commands, for a job of two nodes that are both this machine.
FAKE_SLURM = {
    "srun": """shift
        for node in 0 1; do SLURM_PROCID=$node SLURM_NODEID=$node SLURM_LOCALID=0 "$@" & echo $! >> tasks; done
        status=0; for task in $(cat tasks); do wait "$task" || status=$?; done; rm tasks; exit $status""",
    "scancel": 'echo "scancel $*" >> calls; kill -TERM $(cat tasks)',
    "scontrol": 'echo "scontrol $*" >> calls',
}


@pytest.fixture
def start(tmp_path):
    started = []

    def popen(*command, **env):
        env = {**os.environ, "OMP_NUM_THREADS": "1", "WANDB_MODE": "disabled", **env}
        env["PATH"] = os.pathsep.join([str(tmp_path / "bin"), str(BIN), env["PATH"]])
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(subprocess.Popen(command, cwd=tmp_path, env=env, text=True, start_new_session=True, **pipes))
        return started[-1]

    yield popen
    for process in started:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)


def read_until(process, text):
    seen = ""
    while text not in seen:
        line = process.stderr.readline()
        assert line, seen
        seen += line


def finish(process, status):
    """The pipes close only when every rank has gone, so an orphan would hold this up."""
    output, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode == status, errors
    return output, errors


def test_devices_starts_the_ranks_once_for_all_stages_and_an_error_on_one_ends_them(start, tiny, tmp_path):
    (tmp_path / "rewards.py").write_text(
        "import torch.distributed as dist\ndef odd(rollout):\n"
        "    return [1 / (1 - dist.get_rank())] * len(rollout.captions)\n"
    )
    command = start("captionrl", "train", "rl-mlpr", *tiny, "trainer.devices=2", "rewards.odd.use=rewards.py:odd")
    output, errors = finish(command, 1)
    assert output == "" and "Traceback" not in errors and errors.count("training in") == 3
    assert errors.splitlines()[-1].startswith("Error: The reward 'odd' raised ZeroDivisionError")
    finished = [json.loads(path.with_name("run.json").read_text()) for path in tmp_path.glob("runs/*/result.json")]
    assert [run["starts"][0]["ranks"] for run in finished] == [2, 2]


def test_two_nodes_under_torchrun(start, train, tiny):
    job = ["--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}", "--no-python"]
    nodes = [start("torchrun", f"--node-rank={n}", *job, "captionrl", "train", "rl-scst", *tiny) for n in (0, 1)]
    (first, _), (second, _) = (finish(node, 0) for node in nodes)
    expected = train("rl-scst", runs="one-node", ranks=2).wait().folders
    assert second == ""
    for stage in json.loads(first)["stages"]:
        assert_same_stage(Path(stage["dir"]), expected[stage["name"]])


def test_the_slurm_script_saves_and_requeues_near_the_time_limit(start, tiny, tmp_path):
    (tmp_path / "bin").mkdir()
    for name, body in FAKE_SLURM.items():
        (tmp_path / "bin" / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    job = {"JOB_ID": "77", "JOB_NAME": "captionrl", "NNODES": "2", "NTASKS": "2", "NTASKS_PER_NODE": "1"}
    env = {f"SLURM_{name}": value for name, value in (job | {"NODELIST": "127.0.0.1"}).items()}
    script = start(SLURM_SCRIPT, "pretrain-xe", *tiny, "trainer.max_epochs=-1", MASTER_PORT=str(free_port()), **env)
    read_until(script, "pretrain-xe: step 6")
    script.send_signal(signal.SIGUSR1)
    finish(script, 143)
    assert (tmp_path / "calls").read_text().splitlines() == ["scancel --signal=TERM 77", "scontrol requeue 77"]
    (resume,) = tmp_path.glob("runs/*/resume.ckpt")
    assert json.loads(resume.with_name("run.json").read_text())["starts"][0]["ranks"] == 2

    (tmp_path / "bin" / "srun").write_text("#!/usr/bin/env bash\nexit 1\n")
    finish(start(SLURM_SCRIPT, "pretrain-xe", **env), 1)
    assert (tmp_path / "calls").read_text().count("requeue") == 1  # a failure is not tried again


def test_help_imports_nothing_heavy(start):
    _, imports = finish(start(sys.executable, "-X", "importtime", BIN / "captionrl", "--help"), 0)
    modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "typer" in modules and not modules & {"torch", "numpy", "wandb", "omegaconf", "PIL"}
