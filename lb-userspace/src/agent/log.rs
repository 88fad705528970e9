//! The log on standard error.

use std::{
    io::{self, Write},
    sync::LazyLock,
};

use tracing::{Level, Metadata};
use tracing_subscriber::{filter::Targets, fmt::MakeWriter, layer::SubscriberExt, util::SubscriberInitExt};

use crate::config::{LogFormat, LogLevel};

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

impl MakeWriter<'_> for Stderr {
    type Writer = io::StderrLock<'static>;

    fn make_writer(&self) -> Self::Writer {
        io::stderr().lock()
    }

    fn make_writer_for(&self, event: &Metadata<'_>) -> Self::Writer {
        let mut stderr = self.make_writer();
        // A log that cannot be written must not stop the agent.
        let _ = stderr.write_all(priority_prefix(*event.level()).as_bytes());
        stderr
    }
}

pub fn init(format: LogFormat, level: LogLevel) {
    let level = match level {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
        LogLevel::Trace => Level::TRACE,
    };
    // The libraries' own lines would repeat ours less clearly, and could hold credentials.
    let ours = Targets::new().with_targets(["lb_core", "lb_userspace", "lb_ebpf"].map(|target| (target, level)));
    let registry = tracing_subscriber::registry().with(ours);
    let layer = tracing_subscriber::fmt::layer().with_writer(Stderr).with_target(false).log_internal_errors(false);
    match format {
        LogFormat::Text if *IS_JOURNAL => registry.with(layer.without_time().with_level(false)).init(),
        LogFormat::Text => registry.with(layer).init(),
        LogFormat::Json => registry.with(layer.json().flatten_event(true)).init(),
    }
}
