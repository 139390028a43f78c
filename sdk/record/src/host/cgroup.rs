//! Reads the CPU and memory limits of this process's Linux cgroups. The standard library rounds a
//! CPU quota down, and sysinfo reads only the root group's memory limit, where Slurm sets none.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::thread::sched_getaffinity;

const THIS_PROCESS: &str = "/proc/self";

pub(super) fn allowed_cpus() -> Option<f64> {
    let cpus = sched_getaffinity(None).ok()?;
    Some(cpu_limit(THIS_PROCESS.as_ref(), cpus.count() as usize))
}

pub(super) fn allowed_memory_bytes() -> Option<u64> {
    memory_limit(THIS_PROCESS.as_ref())
}

fn cpu_limit(process: &Path, affinity: usize) -> f64 {
    (groups(process, "cpu").iter())
        .filter_map(|(group, is_v2)| quota(group, *is_v2))
        .fold(affinity as f64, f64::min)
}

/// No limit is written as `max` in version 2, and as a huge number in version 1.
fn memory_limit(process: &Path) -> Option<u64> {
    let limit = |(group, is_v2): (PathBuf, bool)| {
        let name = if is_v2 {
            "memory.max"
        } else {
            "memory.limit_in_bytes"
        };
        let text = fs::read_to_string(group.join(name)).ok()?;
        text.trim().parse().ok()
    };
    let groups = groups(process, "memory");
    groups.into_iter().filter_map(limit).min()
}

/// The folders of the process's cgroups and their ancestors, each with whether it is of version 2.
fn groups(process: &Path, controller: &str) -> Vec<(PathBuf, bool)> {
    let read = |name| fs::read(process.join(name)).unwrap_or_default();
    let (memberships, mounts) = (read("cgroup"), read("mountinfo"));
    let memberships = String::from_utf8_lossy(&memberships);
    String::from_utf8_lossy(&mounts)
        .lines()
        .filter_map(|mount| groups_under(mount, &memberships, controller))
        .flatten()
        .collect()
}

/// The process's groups under one mount. `mount` is a line of `mountinfo`, and `memberships` is the
/// content of the file `cgroup`.
fn groups_under(mount: &str, memberships: &str, controller: &str) -> Option<Vec<(PathBuf, bool)>> {
    let has_controller = |list: &str| list.split(',').any(|name| name == controller);
    let (place, filesystem) = mount.split_once(" - ")?;
    let fields: Vec<_> = filesystem.split(' ').collect();
    let is_v2 = match fields[..] {
        ["cgroup2", ..] => true,
        ["cgroup", _, options] if has_controller(options) => false,
        _ => return None,
    };
    let group = memberships.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let is_wanted = match is_v2 {
            true => controllers.is_empty(),
            false => has_controller(controllers),
        };
        is_wanted.then_some(Path::new(path))
    })?;
    let unescape = |path: &str| path.replace("\\040", " ").replace("\\134", "\\");
    let mut paths = place.split(' ').skip(3).map(unescape);
    // A container may have only its own part of the tree mounted.
    let (root, mount_point) = (paths.next()?, paths.next()?);
    let ancestors = group.strip_prefix(root).ok()?.ancestors();
    let folder = |group| (Path::new(&mount_point).join(group), is_v2);
    Some(ancestors.map(folder).collect())
}

/// No quota is written as `max` in version 2, and as -1 in version 1.
fn quota(group: &Path, is_v2: bool) -> Option<f64> {
    let read = |name| fs::read_to_string(group.join(name)).ok();
    let text = match is_v2 {
        true => read("cpu.max")?,
        false => read("cpu.cfs_quota_us")? + " " + &read("cpu.cfs_period_us")?,
    };
    let positive = |word: &str| word.parse::<u64>().ok().filter(|&micros| micros > 0);
    let mut micros = text.split_whitespace().map(positive);
    Some(micros.next()?? as f64 / micros.next()?? as f64)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// These files, in which `@` stands for the tree's own path.
    fn tree_of(files: &[(&str, &str)]) -> tempfile::TempDir {
        let tree = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let file = tree.path().join(name);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, text.replace('@', tree.path().to_str().unwrap())).unwrap();
        }
        tree
    }

    fn limit_in(files: &[(&str, &str)], affinity: usize) -> f64 {
        cpu_limit(tree_of(files).path(), affinity)
    }

    #[test]
    fn the_memory_limit_of_a_slurm_job_is_found_above_its_task() {
        let version_2 = tree_of(&[
            ("cgroup", "0::/slurm/job_7/step_0/task_0\n"),
            ("mountinfo", "9 1 0:2 / @/v2 rw - cgroup2 none rw\n"),
            ("v2/slurm/job_7/memory.max", "4096\n"),
            ("v2/slurm/job_7/step_0/task_0/memory.max", "max\n"),
        ]);
        let version_1 = tree_of(&[
            ("cgroup", "4:memory:/job_7/step_0\n"),
            ("mountinfo", "9 1 0:2 / @/v1 rw - cgroup cgroup rw,memory\n"),
            ("v1/memory.limit_in_bytes", "9223372036854771712\n"),
            ("v1/job_7/memory.limit_in_bytes", "4096\n"),
        ]);
        for tree in [version_2, version_1] {
            assert_eq!(memory_limit(tree.path()), Some(4096));
        }
    }

    #[test]
    fn the_tightest_quota_keeps_its_fraction_within_the_affinity() {
        let pod = |quota| {
            [
                ("cgroup", "0::/pods/pod/app\n"),
                (
                    "mountinfo",
                    "9 1 0:2 / @/v2 rw shared:4 - cgroup2 none rw\n",
                ),
                ("v2/pods/cpu.max", "max 100000\n"),
                ("v2/pods/pod/cpu.max", quota),
                ("v2/pods/pod/app/cpu.max", "125000 50000\n"),
                ("v2/pods/other/cpu.max", "1000 100000\n"),
            ]
        };
        assert_eq!(limit_in(&pod("150000 100000\n"), 8), 1.5);
        assert_eq!(limit_in(&pod("50000 100000\n"), 8), 0.5);
        assert_eq!(limit_in(&pod("max 100000\n"), 8), 2.5);
        assert_eq!(limit_in(&pod("150000 0\n"), 8), 2.5);
        assert_eq!(limit_in(&pod("150000 100000\n"), 1), 1.0);
        assert_eq!(limit_in(&[], 8), 8.0);
    }

    #[test]
    fn version_1_is_read_where_a_container_has_its_own_group_mounted() {
        let mounts = "7 1 0:2 / @/set rw - cgroup cgroup rw,cpuset\n\
                      8 1 0:3 /a\\134x2db @/v\\0401 ro - cgroup cgroup rw,cpu,cpuacct\n\
                      9 1 0:4 / @/v2 rw - cgroup2 cgroup2 rw\n";
        let files = [
            ("cgroup", "3:cpuset:/\n2:cpu,cpuacct:/a\\x2db/job\n0::/\n"),
            ("mountinfo", mounts),
            ("v 1/cpu.cfs_quota_us", "175000\n"),
            ("v 1/cpu.cfs_period_us", "100000\n"),
            ("v 1/job/cpu.cfs_quota_us", "-1\n"),
            ("v 1/job/cpu.cfs_period_us", "100000\n"),
        ];
        assert_eq!(limit_in(&files, 8), 1.75);
    }

    #[test]
    fn rounded_down_it_is_the_standard_librarys_figure() {
        let whole = std::thread::available_parallelism().unwrap().get();
        assert_eq!(allowed_cpus().unwrap().floor().max(1.0), whole as f64);
    }
}
