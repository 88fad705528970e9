//! A thread with an async runtime of its own, for work that the agent's loop must neither wait for nor hold up.

use std::{io, thread};

use tokio::{runtime, sync::oneshot};

use super::raw;

/// Dropping it drops its tasks, and waits for the thread to end.
pub struct RuntimeThread {
    pub handle: runtime::Handle,
    running: Option<(oneshot::Sender<()>, thread::JoinHandle<()>)>,
}

impl RuntimeThread {
    pub fn start(name: &str) -> io::Result<Self> {
        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        let handle = runtime.handle().clone();
        let (stop, stopped) = oneshot::channel();
        let thread = thread::Builder::new().name(name.into()).spawn(move || drop(runtime.block_on(stopped)))?;
        Ok(Self { handle, running: Some((stop, thread)) })
    }
}

impl Drop for RuntimeThread {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

/// Runs blocking work on a thread of tokio's pool.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> anyhow::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

/// Runs `work` on a short-lived thread, whose every attempt to open a file fails where the kernel can arrange that.
pub fn without_opening_files<T: Send>(work: impl FnOnce() -> T + Send) -> io::Result<T> {
    thread::scope(|scope| {
        let thread = thread::Builder::new().spawn_scoped(scope, || {
            let _ = raw::refuse_to_open_files();
            work()
        })?;
        Ok(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

/// How much CPU time the calling thread has used.
pub fn cpu_time() -> std::time::Duration {
    nix::time::ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Into::into).unwrap_or_default()
}

#[test]
fn only_the_short_lived_thread_is_kept_from_opening_files() {
    let open = || std::fs::File::open("/dev/null").map(drop).map_err(|error| error.kind());
    assert_eq!(without_opening_files(open).unwrap(), Err(io::ErrorKind::NotFound));
    assert_eq!(open(), Ok(()));
}
