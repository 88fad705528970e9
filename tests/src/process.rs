//! Child processes, which end when their handle is dropped.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use nix::{
    sys::signal::{Signal, kill},
    time::clock_getcpuclockid,
    unistd::Pid,
};

use crate::eventually;

const MISSING: &str = "`cargo xtask setup` installs what the lab needs";

/// Runs a command to its end, and gives what it printed.
pub fn output(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {:?}; {MISSING}", command.get_program()))?;
    let (out, err) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    ensure!(output.status.success(), "{command:?} ended with {}: {err}{out}", output.status);
    Ok(out.into())
}

/// What a process and its children use.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// Bytes, with shared pages divided among those who share them.
    pub pss: u64,
    /// The part of `pss` that no file backs, and that the kernel therefore cannot drop or share.
    pub private: u64,
    /// Bytes of heap and stack.
    pub anonymous: u64,
    /// The most bytes that were ever resident.
    pub peak: u64,
    pub descriptors: usize,
    pub cpu: Duration,
}

impl Usage {
    fn add(&mut self, id: &str) -> Result<()> {
        let bytes = |file: &str, field: &str| {
            let text = fs::read_to_string(format!("/proc/{id}/{file}"))?;
            let value = text.lines().find_map(|line| line.strip_prefix(field)?.strip_suffix("kB"));
            anyhow::Ok(value.with_context(|| format!("{file} has no {field}"))?.trim().parse::<u64>()? << 10)
        };
        self.pss += bytes("smaps_rollup", "Pss:")?;
        self.private += bytes("smaps_rollup", "Pss_Anon:")?;
        self.anonymous += bytes("smaps_rollup", "Anonymous:")?;
        self.peak += bytes("status", "VmHWM:")?;
        self.descriptors += fs::read_dir(format!("/proc/{id}/fd"))?.count();
        self.cpu += Duration::from(clock_getcpuclockid(Pid::from_raw(id.parse()?))?.now()?);
        let children = Command::new("pgrep").args(["-P", id]).output()?.stdout;
        String::from_utf8(children)?.lines().try_for_each(|child| self.add(child))
    }
}

/// A process can open nothing until this is dropped.
pub struct DescriptorShortage {
    pid: String,
    former_limit: String,
}

impl Drop for DescriptorShortage {
    fn drop(&mut self) {
        // The process may have ended.
        let _ = output(Command::new("prlimit").args(["--pid", &self.pid, &format!("--nofile={}:", self.former_limit)]));
    }
}

pub struct Process {
    child: Child,
    log: PathBuf,
    /// Where this run's part of the log starts.
    offset: usize,
}

impl Process {
    pub fn spawn(command: &mut Command, log: &Path) -> Result<Self> {
        let file = File::options().create(true).append(true).open(log)?;
        let offset = file.metadata()?.len() as usize;
        command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file);
        let child = command.spawn().with_context(|| format!("cannot run {:?}; {MISSING}", command.get_program()))?;
        Ok(Self { child, log: log.into(), offset })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill(Pid::from_raw(self.child.id() as i32), signal)?)
    }

    pub fn deny_new_descriptors(&self) -> Result<DescriptorShortage> {
        let pid = self.id().to_string();
        let prlimit = |args: &[&str]| output(Command::new("prlimit").args(["--pid", &pid]).args(args));
        let former_limit = prlimit(&["--nofile", "--output=SOFT", "--noheadings"])?.trim().to_owned();
        prlimit(&["--nofile=3:"])?;
        Ok(DescriptorShortage { pid, former_limit })
    }

    /// Lets it run for only a tenth of each `period`, until `duration` is over, as a starved process does.
    pub fn starve(&self, period: Duration, duration: Duration) -> Result<()> {
        for _ in 0..duration.div_duration_f32(period).ceil() as u32 {
            self.signal(Signal::SIGSTOP)?;
            std::thread::sleep(period * 9 / 10);
            self.signal(Signal::SIGCONT)?;
            std::thread::sleep(period / 10);
        }
        Ok(())
    }

    pub fn usage(&self) -> Result<Usage> {
        let mut usage = Usage::default();
        usage.add(&self.id().to_string()).map(|()| usage)
    }

    pub fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    pub fn wait(&mut self) -> Result<ExitStatus> {
        eventually("a process to end", || self.child.try_wait()?.context("it still runs"))
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(fs::read(&self.log).unwrap_or_default().get(self.offset..).unwrap_or_default()).into()
    }

    pub fn wait_for_log(&self, text: &str) -> Result<()> {
        eventually(&format!("{text:?} in {}", self.log.display()), || {
            crate::require!(self.log().contains(text), "it is not there")
        })
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // It may have ended already. nginx's workers would outlive their master.
        if self.is_running() && self.signal(Signal::SIGSTOP).is_ok() {
            let _ = Command::new("pkill").args(["-KILL", "-P", &self.id().to_string()]).status();
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
