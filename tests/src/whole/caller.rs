//! A client on a whole machine, which makes a new connection to the API for each request.

use anyhow::{Result, ensure};

use super::{Console, SystemdMachine};
use crate::eventually;

/// curl ends a request with one of these if it could not connect, or ran out of time.
const NOT_CONNECTED: [&str; 2] = ["7", "28"];

pub struct Caller<'a> {
    machine: &'a SystemdMachine<'a>,
    counted: usize,
}

#[derive(Debug, Default)]
pub struct Calls {
    pub answered: usize,
    pub failed_connects: usize,
    /// These were connected, and then got an error.
    pub broken: usize,
}

impl<'a> Caller<'a> {
    pub fn start(machine: &'a SystemdMachine<'a>, server: &str, per_second: u32) -> Result<Self> {
        machine.sh(&format!(
            "systemd-run --quiet --unit lab-caller --property StandardError=file:/run/calls curl -fsk --http1.1 \
            -H 'Connection: close' --max-time 20 --rate {per_second}/s --output /dev/null \
            --write-out '%{{stderr}}%{{exitcode}}\\n' 'https://{server}/version?[1-500000]'"
        ))?;
        let mut caller = Self { machine, counted: 0 };
        eventually("a first answer", || crate::require!(caller.calls()?.answered > 0, "there is none"))?;
        Ok(caller)
    }

    /// Counts the calls since the last count.
    pub fn calls(&mut self) -> Result<Calls> {
        let log = self.machine.sh("systemctl --quiet is-active lab-caller; cat /run/calls")?;
        let mut calls = Calls::default();
        for code in log.lines().skip(self.counted) {
            self.counted += 1;
            match code {
                "0" => calls.answered += 1,
                _ if NOT_CONNECTED.contains(&code) => calls.failed_connects += 1,
                _ => calls.broken += 1,
            }
        }
        Ok(calls)
    }

    pub fn ensure_all_connected(&mut self) -> Result<Calls> {
        let calls = self.calls()?;
        ensure!(calls.answered > 0 && calls.failed_connects == 0, "some connects failed: {calls:?}");
        Ok(calls)
    }
}
