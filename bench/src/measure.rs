//! Clocks, and means.

use std::time::Instant;

use anyhow::Result;

/// In seconds. CPU time leaves out the time for which other programs had the core.
#[derive(Clone, Copy)]
pub struct Time {
    pub elapsed: f64,
    /// Of this process, and of the children that it has waited for.
    pub cpu: f64,
}

pub fn usage(whose: i32) -> libc::rusage {
    // SAFETY: the structure holds only numbers, and the call fills it.
    unsafe {
        let mut usage = std::mem::zeroed();
        libc::getrusage(whose, &mut usage);
        usage
    }
}

fn cpu_seconds() -> f64 {
    let times = [libc::RUSAGE_SELF, libc::RUSAGE_CHILDREN].map(usage).map(|it| [it.ru_utime, it.ru_stime]);
    times.as_flattened().iter().map(|time| time.tv_sec as f64 + time.tv_usec as f64 / 1e6).sum()
}

/// The time that `work` takes, and its result.
pub fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(Time, T)> {
    let cpu = cpu_seconds();
    let start = Instant::now();
    let result = work()?;
    Ok((Time { elapsed: start.elapsed().as_secs_f64(), cpu: cpu_seconds() - cpu }, result))
}

/// The lowest of each of some costs. Measure rivals in one `round`, so that they take turns: other work
/// only ever slows a run down.
pub fn lowest<const N: usize>(rounds: usize, round: impl Fn() -> Result<[f64; N]>) -> Result<[f64; N]> {
    let mut lowest = [f64::MAX; N];
    for _ in 0..rounds {
        for (lowest, cost) in lowest.iter_mut().zip(round()?) {
            *lowest = lowest.min(cost);
        }
    }
    Ok(lowest)
}

pub fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

pub fn geometric_mean(ratios: impl IntoIterator<Item = f64>) -> f64 {
    mean(&ratios.into_iter().map(f64::ln).collect::<Vec<_>>()).exp()
}

/// A field of `/proc/cpuinfo`.
pub fn processor(field: &str) -> Option<String> {
    let info = std::fs::read_to_string("/proc/cpuinfo").ok()?;
    let mut fields = info.lines().filter_map(|line| line.split_once(':'));
    fields.find(|(name, _)| name.trim() == field).map(|(_, value)| value.trim().into())
}
