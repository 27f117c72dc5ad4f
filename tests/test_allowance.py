import os

import pytest

from yolobatch.runtime import resource_limits as allowance

GB = 1 << 30


@pytest.fixture(autouse=True)
def proc(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(allowance, "_PROC", tmp_path)


@pytest.mark.parametrize(
    ("member", "filesystem", "file", "unlimited"),
    [
        ("0::", "cgroup2 cgroup2 rw", "memory.max", "max"),
        ("5:cpu,memory:", "cgroup cgroup rw,cpu,memory", "memory.limit_in_bytes", 9223372036854771712),
    ],
)
@pytest.mark.parametrize("shown", ["/", "/slurm"])
def test_the_smallest_limit_above_the_process_holds(tmp_path, member, filesystem, file, unlimited, shown):
    limits = {"": unlimited, "slurm": 8 * GB, "slurm/job": GB // 4, "slurm/job/task": unlimited, "slurm/other": 1}
    for group, limit in limits.items():
        (tmp_path / "tree" / group).mkdir()
        (tmp_path / "tree" / group / file).write_text(f"{limit}\n")
    (tmp_path / "cgroup").write_text(f"1:name=systemd:/elsewhere\n{member}/slurm/job/task\n")
    mounts = ["1 0 8:1 / / rw - ext4 /dev/sda rw", f"2 1 0:3 {shown} {tmp_path}/tree{shown} rw shared:9 - {filesystem}"]
    (tmp_path / "mountinfo").write_text("\n".join(mounts))
    assert allowance.get_usable_memory_bytes(None) == GB // 4
    assert allowance.get_usable_memory_bytes(100) == 100 << 20


@pytest.mark.parametrize(
    ("variables", "limit"),
    [
        ({"MEM_PER_GPU": "512", "JOB_GPUS": "2,3"}, GB),
        ({"MEM_PER_CPU": "256", "CPUS_ON_NODE": "4"}, GB),
        ({"MEM_PER_NODE": "1024"}, GB),
        ({"MEM_PER_NODE": "0"}, None),  # --mem=0 is the whole node's
    ],
)
def test_slurms_statement_holds_without_a_cgroup(monkeypatch, variables, limit):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert allowance.read_memory_limit_bytes() == limit
