//! The agent's side of its unit. None of this does anything unless systemd has asked for it.

use std::{fs, path::PathBuf, time::Duration};

use lb_core::model::back_off;
use sd_notify::NotifyState;
use tokio::time::sleep;
use tracing::warn;

use crate::sys::monotonic_ns;

const FIRST_PAUSE: Duration = Duration::from_secs(1);
/// kubelet's start waits for ours.
const LONGEST_PAUSE: Duration = Duration::from_secs(15);
/// A run that lasted this long is no part of a series of failures.
const GOOD_RUN: Duration = Duration::from_secs(60);

fn notify(states: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(states) {
        warn!("cannot notify systemd: {error}");
    }
}

fn set_status(status: &str) {
    notify(&[NotifyState::Status(status)]);
}

/// Lets `systemctl start` return, and the units that are ordered after ours go on.
pub fn report_running(status: &str) {
    notify(&[NotifyState::Status(status), NotifyState::Ready]);
}

pub fn feed_watchdog() {
    notify(&[NotifyState::Watchdog]);
}

/// Feeds the watchdog for as long as `is_alive` answers.
pub async fn keep_watchdog_fed(is_alive: impl AsyncFn() -> bool) {
    let Some(limit) = sd_notify::watchdog_enabled() else { return };
    while is_alive().await {
        feed_watchdog();
        sleep(limit / 4).await;
    }
}

/// The file holds how many starts there have been in quick succession, and the time of the last. systemd removes it when
/// the unit is stopped.
fn starts_file() -> Option<PathBuf> {
    std::env::var_os("NOTIFY_SOCKET")?;
    Some(PathBuf::from(std::env::var_os("RUNTIME_DIRECTORY")?).join("starts"))
}

/// The first restart is immediate, since on the proxy the node is cut off until then.
fn pause_after(failures: u32) -> Duration {
    if failures < 2 { Duration::ZERO } else { back_off(failures - 1, FIRST_PAUSE, LONGEST_PAUSE) }
}

/// Waits if the last runs have failed. systemd can do that itself only from version 254.
pub async fn back_off_after_failures() {
    let Some(file) = starts_file() else { return };
    let recent = |text: String| {
        let (count, at) = text.split_once(' ')?;
        let age = Duration::from_nanos(monotonic_ns().saturating_sub(at.parse().ok()?));
        count.parse::<u32>().ok().filter(|_| age < GOOD_RUN)
    };
    let failures = fs::read_to_string(&file).ok().and_then(recent).unwrap_or(0);
    if let Err(error) = fs::write(&file, format!("{} {}", failures.saturating_add(1), monotonic_ns())) {
        warn!("cannot write {}: {error}; restarts will not slow down", file.display());
    }
    let pause = pause_after(failures);
    if !pause.is_zero() {
        let status = format!("waiting for {} s, because the last {failures} runs failed", pause.as_secs());
        warn!("{status}");
        set_status(&status);
        sleep(pause).await;
    }
}

/// A run that was told to stop has not failed.
pub fn forget_failures() {
    if let Some(file) = starts_file() {
        let _ = fs::remove_file(file);
    }
}

#[test]
fn the_pause_starts_with_the_second_failure_and_has_a_limit() {
    assert_eq!([0, 1, 2, 3, 4, u32::MAX].map(|failures| pause_after(failures).as_secs()), [0, 0, 1, 2, 4, 15]);
}
