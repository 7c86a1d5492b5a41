"""Reading the CPU quota, from files laid out as Linux's are."""

import pytest

from opreg import _native

V2 = "30 24 0:26 {top} /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = (
    "31 24 0:27 {top} /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
    "32 24 0:28 {top} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
)


def v1_limit(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("mounts", "groups", "files", "expected"),
    [
        (V2.format(top="/"), "0::/", {"cpu.max": "150000 100000"}, 2),
        (V2.format(top="/"), "0::/a/b", {"a/b/cpu.max": "max 100000"}, None),
        (
            V2.format(top="/"),
            "0::/a/b/c",
            {"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000", "a/b/c/cpu.max": "8 1"},
            3,
        ),
        (V2.format(top="/"), "0::/a", {"other/cpu.max": "1 1"}, None),
        (V2.format(top=r"/a\134x2db"), r"0::/a\x2db/c", {"c/cpu.max": "5 1"}, 5),
        (V2.format(top="/a"), "0::/ab", {"cpu.max": "5 1"}, None),
        (
            V1.format(top="/"),
            "5:cpuset:/other\n4:cpu,cpuacct:/job/step\n0::/",
            v1_limit("cpu,cpuacct/job", "400000")
            | v1_limit("cpu,cpuacct/job/step", "-1")
            | v1_limit("cpu,cpuacct/other", "1000"),
            4,
        ),
        (V1.format(top="/docker/1"), "4:cpu,cpuacct:/docker/1", v1_limit("cpu,cpuacct", "500"), 1),
        ("", "", {}, None),
    ],
)
def test_the_tightest_quota_above_the_process_counts(mounts, groups, files, expected, tmp_path):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/mountinfo": mounts, "proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert _native.cpu_quota(str(tmp_path)) == expected
