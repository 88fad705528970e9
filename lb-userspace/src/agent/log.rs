//! The log on standard error. A thread of its own writes it, because whatever reads that stream may wait for a disk.

use std::{
    io::{self, Write},
    sync::{
        LazyLock, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc::{self, SyncSender},
    },
    thread,
    time::Duration,
};

use tracing::{Level, Metadata, warn};
use tracing_subscriber::{
    Registry, filter::Targets, fmt::MakeWriter, layer::SubscriberExt, reload, util::SubscriberInitExt,
};

use crate::{
    config::{LogFormat, LogLevel},
    text::printable,
};

/// Lines beyond these are dropped while the reader does not read.
const QUEUED_LINES: usize = 2048;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

enum Job {
    Write(String),
    /// The sender is dropped once every line before it is written.
    Flush(mpsc::Sender<()>),
}

static QUEUE: OnceLock<SyncSender<Job>> = OnceLock::new();
static DROPPED_LINES: AtomicU64 = AtomicU64::new(0);
static FILTER: OnceLock<reload::Handle<Targets, Registry>> = OnceLock::new();

/// systemd names the stream that leads to the journal, and a process may inherit that name without the stream.
static IS_JOURNAL: LazyLock<bool> = LazyLock::new(|| {
    let stream = nix::sys::stat::fstat(io::stderr()).map(|stat| format!("{}:{}", stat.st_dev, stat.st_ino));
    stream.is_ok_and(|stream| std::env::var("JOURNAL_STREAM") == Ok(stream))
});

/// What a line must start with for the journal to know its priority. It is empty for any other reader.
pub fn priority_prefix(level: Level) -> &'static str {
    match level {
        _ if !*IS_JOURNAL => "",
        Level::ERROR => "<3>",
        Level::WARN => "<4>",
        Level::INFO => "<6>",
        _ => "<7>",
    }
}

struct Stderr;

/// Each write is one whole event. It stays one line, whatever text it quotes.
struct Line {
    prefix: &'static str,
}

impl Write for Line {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let line = format!("{}{}\n", self.prefix, printable(String::from_utf8_lossy(event).trim_end_matches('\n')));
        if QUEUE.get().is_none_or(|queue| queue.try_send(Job::Write(line)).is_err()) {
            DROPPED_LINES.fetch_add(1, Relaxed);
        }
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl MakeWriter<'_> for Stderr {
    type Writer = Line;

    fn make_writer(&self) -> Line {
        Line { prefix: "" }
    }

    fn make_writer_for(&self, event: &Metadata<'_>) -> Line {
        Line { prefix: priority_prefix(*event.level()) }
    }
}

fn filter(level: LogLevel) -> Targets {
    let level = match level {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
        LogLevel::Trace => Level::TRACE,
    };
    // The libraries' own lines would repeat ours less clearly, and could hold credentials.
    Targets::new().with_targets(["lb_core", "lb_userspace", "lb_ebpf"].map(|target| (target, level)))
}

pub fn set_level(level: LogLevel) {
    if let Some(handle) = FILTER.get() {
        // That fails only once the log has been dropped, which it never is.
        let _ = handle.reload(filter(level));
    }
}

fn write_lines(jobs: mpsc::Receiver<Job>) {
    for job in jobs {
        match job {
            // There is nowhere to report that this has failed.
            Job::Write(line) => drop(io::stderr().write_all(line.as_bytes())),
            Job::Flush(done) => drop(done),
        }
        if let dropped @ 1.. = DROPPED_LINES.swap(0, Relaxed) {
            warn!("{dropped} lines of this log were dropped, because nothing was reading it");
        }
    }
}

/// Waits for a moment until the lines so far are written.
pub fn flush() {
    let (done, flushed) = mpsc::channel();
    if QUEUE.get().is_some_and(|queue| queue.try_send(Job::Flush(done)).is_ok()) {
        let _ = flushed.recv_timeout(FLUSH_TIMEOUT);
    }
}

pub fn init(format: LogFormat, level: LogLevel) -> io::Result<()> {
    let (queue, jobs) = mpsc::sync_channel(QUEUED_LINES);
    thread::Builder::new().name("log".into()).spawn(|| write_lines(jobs))?;
    QUEUE.get_or_init(|| queue);
    let (filter, handle) = reload::Layer::new(filter(level));
    FILTER.get_or_init(|| handle);
    let registry = tracing_subscriber::registry().with(filter);
    let layer = tracing_subscriber::fmt::layer().with_writer(Stderr).with_target(false).log_internal_errors(false);
    match format {
        LogFormat::Text if *IS_JOURNAL => registry.with(layer.without_time().with_level(false)).init(),
        LogFormat::Text => registry.with(layer).init(),
        LogFormat::Json => registry.with(layer.json().flatten_event(true)).init(),
    }
    Ok(())
}
