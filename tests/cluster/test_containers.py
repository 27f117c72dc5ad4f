"""Jobs in real containers. The slim test image mounts this environment's packages."""

import os
import shlex
import shutil
import subprocess
import tomllib

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.cluster.site import (
    HOST_PACKAGE_SETTINGS,
    PACKAGES,
    SLIM_IMAGE,
    get_status,
    read_batch_script,
    run_cli,
    run_in_cluster,
    run_make,
    run_process,
    wait_for_ended_jobs,
    write_profile,
)
from tests.harness import ROOT, TINY, read_json, require_dependency
from tests.servers import S3_SECRET, S3_USER, create_minio_server, create_registry_server, wait_until
from yolobatch.pipeline.executors.slurm import container, mounts
from yolobatch.storage import Location, apply_storage_options

PODMAN_OPTIONS = ["--runtime=runc", "--ulimit=nofile=1024", "--ulimit=nproc=1024"]


@pytest.mark.slow
@run_in_cluster()
def test_eight_gpus_on_two_nodes_in_apptainer_from_a_registry_on_s3(tmp_path, shapes, image):
    with create_registry_server(tmp_path) as registry, create_minio_server(tmp_path / "s3") as s3:
        image_reference = f"{registry.address}/team/yolobatch:1"
        run_process("podman", "tag", image, image_reference).assert_succeeded()
        run_make("push", f"IMAGE={image_reference}", "ENGINE=podman", "ARGS=--tls-verify=false").assert_succeeded()
        run_process("podman", "untag", image, image_reference).assert_succeeded()
        options = {"s3": {"endpoint_url": f"http://{s3.address}", "key": S3_USER, "secret": S3_SECRET, "anon": False}}
        (tmp_path / "job.yaml").write_text(yaml.safe_dump({"storage_options": options}))
        with pytest.MonkeyPatch.context() as patch:  # so that the submission depends only on its config
            patch.setenv("FSSPEC_S3", "")
            apply_storage_options(options)
        files = [(str(file.relative_to(shapes)), file.read_bytes()) for file in shapes.rglob("*.*")]
        Location.from_url("s3://bucket/source").write_files(files)

        cache, logs = tmp_path / "images cache", tmp_path / "logs"
        profile = write_profile(
            tmp_path, **HOST_PACKAGE_SETTINGS, insecure_registry=True, image_cache=str(cache), log_folder=str(logs)
        )
        make_variables = [
            f"CLUSTER={profile}",
            f"IMAGE={image_reference}",
            f"CONFIG={tmp_path}/job.yaml",
            "DATA=s3://bucket/source",
        ]
        output = run_make(
            "submit-train", "GPUS=8", *make_variables, "OUT=s3://bucket/out", f"ARGS={shlex.join(TINY)} --wait"
        ).assert_succeeded()
        assert "ranks: 8 x CPU on 2 nodes" in output
        out, jobs = Location.from_url("s3://bucket/out"), wait_for_ended_jobs()
        assert (out / "runs/exp/report.html").exists() and (out / "runs/exp/export/model.onnx").exists()
        assert {row["State"] for rows in jobs.values() for row in rows} == {"COMPLETED"}
        assert jobs["train"][0]["NNodes"] == "2" and "gpu=8" in jobs["train"][0]["AllocTRES"]
        assert f"afterok:{jobs['pull'][0]['JobID']}" in read_batch_script(jobs["index"][0])

        saved = [(out / path).read() for path, _ in out.walk(lambda _: False)]
        saved += [file.read_bytes() for file in logs.rglob("*") if file.is_file()]
        assert not [data for data in [*saved, output.encode()] if S3_SECRET.encode() in data]

        (sif,) = cache.glob("cache/oci-tmp/*")
        mtime_ns = sif.stat().st_mtime_ns
        for pull in ("job", "login", "node"):
            profile_values = yaml.safe_load(profile.read_text()) | {"pull": pull, "image": image_reference}
            anchors = ["--config", tmp_path / "job.yaml", "--out", out.url, *TINY[:6], "--name", pull, "--wait"]
            output = run_cli(
                "anchors", *anchors, "--cluster", write_profile(tmp_path, **profile_values)
            ).assert_succeeded()
            assert f"is {sif}" in output and ("pull      job" in output) == (pull == "job")
        assert list(cache.glob("cache/oci-tmp/*")) == [sif] and sif.stat().st_mtime_ns == mtime_ns
        profile_values |= {"pull": "job", "image": f"{image_reference}-typo"}
        run_cli(
            "anchors", *anchors, "--name", "c", "--cluster", write_profile(tmp_path, **profile_values)
        ).assert_refused("The pull step", "typo")


@pytest.mark.slow
@run_in_cluster()
def test_special_characters_in_paths_are_preserved_and_source_is_read_only(tmp_path, shapes, image):
    special_name, sif = "a b'\"; $(touch ran) `touch ran` $HOME,x:y", tmp_path / "built.sif"
    source = shutil.copytree(shapes, tmp_path / special_name / "source")
    shutil.move(source / "JPEGImages", tmp_path / "elsewhere")
    (tmp_path / "scratch").symlink_to(tmp_path)
    (source / "JPEGImages").symlink_to(tmp_path / "scratch/elsewhere")
    run_make("sif", f"IMAGE={image}", f"SIF={sif}", "ENGINE=podman").assert_succeeded()

    # Python runs this hook at startup, in the container.
    (hook := tmp_path / "hook").mkdir()
    writable = f"[os.access(path, os.W_OK) for path in {[str(source), str(source / 'JPEGImages')]}]"
    (hook / "sitecustomize.py").write_text(f"import os, sys; print(sys.prefix, 'can write:', {writable})")
    mount_settings = {
        "binds": [HOST_PACKAGE_SETTINGS["binds"], f"{hook}:{hook}"],
        "run_options": [f"--env=PYTHONPATH={PACKAGES}:{hook}"],
    }
    engine = {"runtime": "podman", "image": image}
    engine["run_options"] = [*mount_settings["run_options"], *PODMAN_OPTIONS]
    for runtime, profile_values in {"apptainer": mount_settings, "podman": mount_settings | engine}.items():
        out = tmp_path / special_name / runtime
        make_variables = [
            f"CLUSTER={write_profile(tmp_path, **profile_values)}",
            f"SIF={sif}",
            f"DATA={source}",
            f"OUT={out}",
            f"NAME={special_name}",
        ]
        output = run_make("submit-anchors", *make_variables, f"ARGS={shlex.join(TINY[:6])} --wait").assert_succeeded()
        assert f"with {runtime}" in output and "[anchors] /opt/yolobatch can write: [False, False]" in output
        assert read_json(out / "runs" / special_name / "anchors.json")["boxes"] > 24
        assert len([file.read_bytes() for file in out.glob("dataset/images/*/*")]) == 24
    assert not list(tmp_path.rglob("ran")) and not (ROOT / "ran").exists()

    (hook / "sitecustomize.py").write_text("import yolobatch; yolobatch.__version__ = '0.0.1'")
    prepare = ["prepare", "--data", source, "--out", tmp_path / "o", "--image", sif, "--wait"]
    run_cli(*prepare, "--cluster", write_profile(tmp_path, **mount_settings)).assert_refused(
        "runs yolobatch 0.0.1", "make image"
    )
    assert get_status(tmp_path / "o")["steps"]["index"]["state"] == "failed"


@pytest.mark.slow
@pytest.mark.parametrize("has_init", [True, False])
def test_podman_step_has_symlinks_groups_and_credentials_and_exits_on_sigterm(tmp_path, monkeypatch, has_init):
    require_dependency(
        shutil.which("podman") and run_process("podman", "image", "exists", SLIM_IMAGE).status == 0,
        "run tests/cluster/slim-image",
    )
    for directory in ("source", "lustre/set", "lustre/raw", "home/.aws", "tmp"):
        (tmp_path / directory).mkdir(parents=True)
    files = {"lustre/set/a.jpg": "a", "lustre/raw/b.jpg": "b", "home/.aws/credentials": "c", "key.json": "d"}
    for file, text in files.items():
        (tmp_path / file).write_text(text)
    links = {
        "scratch": "lustre",
        "source/images": "../scratch/set",
        "lustre/set/b.jpg": f"{tmp_path}/scratch/raw/b.jpg",
    }
    for link, target in links.items():
        (tmp_path / link).symlink_to(target)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "key.json"))
    monkeypatch.setattr(container.tempfile, "tempdir", str(tmp_path / "tmp"))  # mounting /tmp would expose all
    monkeypatch.setattr(os, "getgroups", lambda: [4321])
    if not has_init:
        monkeypatch.setattr(shutil, "which", lambda name, which=shutil.which, **_: name == "podman" and which(name))

    directories = dict.fromkeys(
        [*mounts.find_source_directories(tmp_path / "source"), *mounts.find_credential_paths()], False
    )
    podman = container.build_container_command(
        container.Container("podman", SLIM_IMAGE, "", False, [], PODMAN_OPTIONS), directories, False
    )
    script = 'echo $(cat "$0"/images/* ~/.aws/credentials "$GOOGLE_APPLICATION_CREDENTIALS") $(id -G); exec sleep 600'
    with subprocess.Popen(
        [*podman, "sh", "-c", script, tmp_path / "source"], stdout=subprocess.PIPE, text=True
    ) as step:
        text, *groups = step.stdout.readline().split()
        step.terminate()
        wait_until(lambda: step.poll() is not None)
    assert text == "abcd" and "4321" in groups


def test_image_pins_satisfy_project_requirements():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = (ROOT / "images/requirements.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))
    extras = project["optional-dependencies"]
    for requirement in map(
        Requirement, project["dependencies"] + extras["s3"] + extras["gs"] + extras["az"] + extras["ncnn"]
    ):
        assert requirement.specifier.contains(pins[canonicalize_name(requirement.name)])
