import pytest

from tests.harness import ROOT, yolobatch
from yolobatch.pipeline.executors.slurm import container, queue


def run_dry_run(shapes, tmp_path, profile, *options):
    return yolobatch("run", "--data", shapes, "--out", tmp_path / "o", "--dry-run", "--cluster", profile, *options)


def test_step_settings_override_profile_defaults(shapes, tmp_path):
    text = run_dry_run(shapes, tmp_path, ROOT / "slurm/profiles/example.yaml", "--gpus", 2).assert_succeeded()
    lines = {line.split()[0]: line for line in text.splitlines()}
    assert "array of 32" in lines["convert"] and "--partition=cpu" in lines["convert"] and "gpu" not in lines["anchors"]
    for part in [
        "--partition=gpu",
        "--account=my-project",
        "--time=12:00:00",
        "--cpus-per-task=16",
        "--gpus-per-node=a100:2",
    ]:
        assert part in lines["train"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("partiton: a", "Did you mean partition?"),
        ("steps: {training: {qos: a}}", "Did you mean train?"),
        ("steps: {train: {memroy: 1G}}", "steps.train.memroy is not a known key. Did you mean memory?"),
        ("time: 2 hours", "time cannot be '2 hours'"),
        ('account: "a\\nb"', "account cannot be"),
        ("steps: {train: {sbatch: {clusters: a}}}", "give `clusters` once"),
        ("sbatch: {clusters: 'a,b'}", "Name one in the profile"),
        ("runtime: lxc", "runtime cannot be 'lxc'"),
        ("image: ./no.sif", "no.sif does not exist"),
    ],
)
def test_invalid_profile_error_names_the_problem(shapes, tmp_path, text, message):
    (tmp_path / "site.yaml").write_text(text)
    run_dry_run(shapes, tmp_path, tmp_path / "site.yaml", "--gpus", 4).assert_refused(message)


def test_gpu_count_above_node_capacity_requests_several_nodes(shapes, tmp_path):
    (profile := tmp_path / "site.yaml").write_text(
        "gpus_per_node: 4\nuse_gres: true\nimage: host/team/image:1\nruntime: apptainer"
    )
    text = run_dry_run(shapes, tmp_path, profile, "--gpus", 12).assert_succeeded()
    assert "--nodes=3 --cpus-per-task=16 --gres=gpu:4" in text and "\npull " in text and "docker://host/team" in text
    assert "submitting environment" in run_dry_run(shapes, tmp_path, profile, "--image", "none").assert_succeeded()
    run_dry_run(shapes, tmp_path, profile, "--gpus", 5).assert_refused("evenly")


def test_apptainer_module_takes_precedence_over_login_node_podman(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(container.shutil, "which", lambda name, **_: name == "podman")
    (profile := tmp_path / "site.yaml").write_text("image: team/image")
    assert "with podman" in run_dry_run(shapes, tmp_path, profile).assert_succeeded()
    profile.write_text("image: team/image\nsetup: module load Apptainer/1.4")
    assert "with apptainer" in run_dry_run(shapes, tmp_path, profile).assert_succeeded()


def test_mig_slices_are_not_counted_as_gpus(shapes, tmp_path, monkeypatch):
    nodes = [("a100:2(S:0,1),gpu:1g.5gb:14(S:1),tmp:100G", 64, "new"), ("v100:8", 16, "old")]
    scontrol_outputs = {
        "partition": "PartitionName=gpu Default=YES",
        "node": "\n".join(f"CPUTot={c} AvailableFeatures={f} Gres=gpu:{g} Partitions=gpu" for g, c, f in nodes),
    }
    monkeypatch.setattr(queue, "try_command", lambda *command, **_: scontrol_outputs.get(command[-1], ""))
    (profile := tmp_path / "site.yaml").write_text("constraint: new")
    assert (
        "--nodes=2 --cpus-per-task=16 --gpus-per-node=2"
        in run_dry_run(shapes, tmp_path, profile, "--gpus", 4).assert_succeeded()
    )


def test_gpu_flags_are_only_for_gpu_steps_and_arguments_contain_no_secret(tmp_path, monkeypatch):
    monkeypatch.setattr(container.shutil, "which", lambda name, **_: name)
    monkeypatch.setenv("SLURM_JOB_GPUS", "2,3")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "sesame")
    flags = {"apptainer": "--nv", "docker": '--gpus="device=2,3"', "podman": "--device=nvidia.com/gpu=3"}
    for runtime, flag in flags.items():
        image = container.Container(runtime, "image", "", False, [], [])
        with_gpus, without_gpus = (container.build_container_command(image, {}, on_gpu) for on_gpu in (True, False))
        assert flag in with_gpus and flag not in without_gpus and "sesame" not in str(with_gpus)
        assert ("--env=AWS_SECRET_ACCESS_KEY" in without_gpus) == (runtime != "apptainer") == ("--init" in without_gpus)
