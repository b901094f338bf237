//! What the system tells about the machine and its processes. Where it has no `/proc`, that is little.

use std::{fs, path::Path, time::Duration};

use anyhow::{Context, Result};

use crate::{
    Options,
    report::{Figure, Unit},
};

/// The unit of CPU time in `/proc`, which Linux fixes for programs whatever its own timer does.
const CLOCK_TICK: Duration = Duration::from_millis(10);

/// What a process has used since it started.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Usage {
    pub cpu: Duration,
    pub resident_bytes: u64,
    pub peak_resident_bytes: u64,
}

impl Usage {
    pub fn of(process: u32) -> Option<Self> {
        let read = |file| fs::read_to_string(format!("/proc/{process}/{file}")).ok();
        Self::parse(&read("stat")?, &read("status")?)
    }

    /// How busy a process was in the `seconds` between two looks at it.
    pub fn cores(from: Option<Self>, to: Option<Self>, seconds: f64) -> Figure {
        Figure::new(Unit::Cores, from.zip(to).map(|(from, to)| to.cpu.saturating_sub(from.cpu).as_secs_f64() / seconds))
    }

    fn parse(stat: &str, status: &str) -> Option<Self> {
        // The program's name comes first, in brackets, and may hold anything. User and system time are fields 14 and 15.
        let times = stat.rsplit_once(')')?.1.split_whitespace().skip(11).take(2);
        let ticks: u32 = times.map(|ticks| ticks.parse::<u32>().ok()).sum::<Option<u32>>()?;
        Some(Self {
            cpu: CLOCK_TICK * ticks,
            resident_bytes: kibibytes(status, "VmRSS")?,
            peak_resident_bytes: kibibytes(status, "VmHWM")?,
        })
    }
}

/// Describes the build and the machine in one line, since figures cannot be compared without that.
pub fn describe(options: &Options) -> Result<String> {
    let read = |file| fs::read_to_string(file).unwrap_or_default();
    let build = if cfg!(debug_assertions) { "DEBUG build, whose figures mean nothing" } else { "release build" };
    let mut parts = vec![format!("rangelog-bench {}, {build}", env!("CARGO_PKG_VERSION"))];
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let cpus = read("/proc/cpuinfo");
    parts.push(format!("{cores} cores of {}", field(&cpus, "model name").unwrap_or(std::env::consts::ARCH)));
    let memory = kibibytes(&read("/proc/meminfo"), "MemTotal");
    parts.extend(memory.map(|bytes| format!("{} of memory", Figure::bytes(bytes))));
    if options.server.is_empty() {
        let dir = options.dir.canonicalize().with_context(|| format!("--dir {:?} cannot be used", options.dir))?;
        parts.extend(file_system(&read("/proc/mounts"), &dir).map(|kind| match kind {
            "tmpfs" | "ramfs" => {
                format!("data IN MEMORY ({kind}), where a sync costs nothing: choose a disk with --dir")
            }
            _ => format!("data on {kind}"),
        }));
        parts.extend(options.set.iter().map(|(key, value)| format!("{key}={value}")));
    } else {
        parts.push(format!("the nodes are at {}", options.server.join(",")));
    }
    Ok(parts.join("; "))
}

pub fn free_bytes(dir: &Path) -> Option<u64> {
    rustix::fs::statvfs(dir).ok().map(|space| space.f_bavail * space.f_frsize)
}

fn file_system<'a>(mounts: &'a str, dir: &Path) -> Option<&'a str> {
    let mounts = mounts.lines().filter_map(|line| {
        let mut fields = line.split(' ').skip(1);
        fields.next().zip(fields.next())
    });
    mounts.filter(|(point, _)| dir.starts_with(point)).max_by_key(|(point, _)| point.len()).map(|(_, kind)| kind)
}

fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines().filter_map(|line| line.split_once(':')).find(|(key, _)| key.trim() == name).map(|(_, it)| it.trim())
}

/// The bytes in a field like `MemTotal: 4 kB`.
fn kibibytes(text: &str, name: &str) -> Option<u64> {
    Some(field(text, name)?.strip_suffix(" kB")?.parse::<u64>().ok()? * 1024)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn usage_is_user_plus_system_time_whatever_the_program_is_called() {
        let stat = "41 (a) b c) S 1 41 41 0 -1 4194304 900 0 7 0 120 35 8 9 20 0 5 0 100";
        let usage = Usage::parse(stat, "VmPeak:\t 9000 kB\nVmHWM:\t    2048 kB\nVmRSS:\t 1000 kB\n");
        let cpu = Duration::from_millis(1550);
        assert_eq!(usage, Some(Usage { cpu, resident_bytes: 1000 << 10, peak_resident_bytes: 2 << 20 }));
    }

    #[test]
    fn a_directory_is_on_the_deepest_mount_above_it() {
        let mounts = "/dev/vda / ext4 rw 0 0\ntmpfs /tmp tmpfs rw 0 0\n";
        assert_eq!(["/tmp/a", "/tmpa"].map(|dir| file_system(mounts, Path::new(dir))), [Some("tmpfs"), Some("ext4")]);
    }
}
