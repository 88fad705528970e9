//! Makes the loading of eBPF programs wait for as long as a scenario likes, as it can on a busy node.
//!
//! Without seccomp, each load begins by reading the kernel's BTF. A named pipe is mounted in that file's place, for one
//! process only.

use std::{
    fs::File,
    os::unix::fs::OpenOptionsExt,
    path::PathBuf,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use anyhow::Result;
use nix::{sys::stat::Mode, unistd::mkfifo};

use crate::{Lab, Restriction, eventually};

pub struct LoadStall(PathBuf);

impl LoadStall {
    pub fn new(lab: &Lab) -> Result<Self> {
        let pipe = lab.dir.join(format!("btf-{:08x}", fastrand::u32(..)));
        mkfifo(&pipe, Mode::S_IRWXU)?;
        Ok(Self(pipe))
    }

    pub fn restriction(&self) -> Restriction {
        Restriction::WithoutSeccompAfter(format!("mount --bind {} /sys/kernel/btf/vmlinux", self.0.display()))
    }

    /// This fails unless a load is waiting.
    fn open(&self) -> Result<File> {
        Ok(File::options().write(true).custom_flags(libc::O_NONBLOCK).open(&self.0)?)
    }

    /// Waits until a load has begun. That load goes on when the result is dropped.
    pub fn catch(&self) -> Result<File> {
        eventually("a load to begin", || self.open())
    }

    /// Lets every load through while `work` runs.
    pub fn lifted<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let done = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(Ordering::Relaxed) {
                    drop(self.open());
                    thread::sleep(Duration::from_millis(20));
                }
            });
            let result = work();
            done.store(true, Ordering::Relaxed);
            result
        })
    }
}
