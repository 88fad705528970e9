//! The last thousand changes: `events.jsonl` in the state directory.
//!
//! The first line gives the format's version, and each other line is one change. A line that a crash has torn is skipped.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    path::{Path, PathBuf},
    sync::mpsc,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use tokio::sync::oneshot;
use tracing::warn;

use crate::{control::schema::Change, text::since_1970};

pub const FILE: &str = "events.jsonl";
pub const TEMPORARY: &str = "events.jsonl.new";
const HEADER: &str = r#"{"version":1}"#;
const KEPT: usize = 1000;
/// The file is cut back to [`KEPT`] changes each time that this many have been added.
const REWRITE_AFTER: usize = 250;
const SIZE_LIMIT: u64 = 16 << 20;

/// The oldest comes first. There are none where no agent has run.
pub fn read(dir: &Path) -> Result<Vec<Change>> {
    let (path, mut bytes) = (dir.join(FILE), Vec::new());
    match File::open(&path).and_then(|file| file.take(SIZE_LIMIT).read_to_end(&mut bytes)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        result => result.with_context(|| format!("cannot read {}", path.display()))?,
    };
    let mut lines = bytes.split(|&byte| byte == b'\n');
    let is_newer =
        |line: &[u8]| line.starts_with(b"{\"version\":") && line.ends_with(b"}") && line != HEADER.as_bytes();
    ensure!(!lines.next().is_some_and(is_newer), "{} was written by a later release", path.display());
    let mut changes: Vec<_> = lines.filter_map(|line| serde_json::from_slice(line).ok()).collect();
    changes.drain(..changes.len().saturating_sub(KEPT));
    Ok(changes)
}

/// The changes of the last `period`, by this node's clock.
pub fn read_recent(dir: &Path, period: Duration) -> Result<Vec<Change>> {
    let start = since_1970().saturating_sub(period);
    Ok(read(dir)?.into_iter().filter(|change| change.since_1970() >= start).collect())
}

fn line(change: &Change) -> String {
    serde_json::to_string(change).unwrap_or_default() + "\n"
}

struct Appender {
    dir: PathBuf,
    /// How many changes can be added before the next rewrite. It is zero while the file may end in a torn line.
    room: usize,
}

impl Appender {
    fn append(&mut self, change: &Change) -> Result<()> {
        let (path, room) = (self.dir.join(FILE), std::mem::take(&mut self.room));
        if room == 0 {
            let (kept, temporary) = (read(&self.dir)?.iter().map(line).collect::<String>(), self.dir.join(TEMPORARY));
            let mut file = File::create(&temporary)?;
            file.write_all(format!("{HEADER}\n{kept}").as_bytes())?;
            file.sync_all()?;
            fs::rename(temporary, &path)?;
        }
        File::options().append(true).open(path)?.write_all(line(change).as_bytes())?;
        self.room = room.checked_sub(1).unwrap_or(REWRITE_AFTER);
        Ok(())
    }
}

enum Job {
    Append(Change),
    Flush(oneshot::Sender<()>),
}

/// Writes on a thread of its own, because a slow disk must not delay a failover.
pub struct Writer(mpsc::SyncSender<Job>);

impl Writer {
    pub fn start(dir: PathBuf) -> io::Result<Self> {
        let (sender, jobs) = mpsc::sync_channel(256);
        thread::Builder::new().name("history".into()).spawn(move || {
            let (mut appender, mut was_failing) = (Appender { dir, room: 0 }, false);
            for job in jobs {
                match job {
                    Job::Flush(reply) => drop(reply.send(())),
                    Job::Append(change) => {
                        let result = appender.append(&change);
                        if let (Err(error), false) = (&result, was_failing) {
                            let path = appender.dir.join(FILE);
                            warn!("cannot add to {}: {error:#}; `lbctl events` will miss some changes", path.display());
                        }
                        was_failing = result.is_err();
                    }
                }
            }
        })?;
        Ok(Self(sender))
    }

    /// While the disk hangs, changes are dropped. The log still has them.
    pub fn append(&self, change: Change) {
        let _ = self.0.try_send(Job::Append(change));
    }

    /// The future ends when everything before it has been written.
    pub fn flush(&self) -> impl Future<Output = ()> + use<> {
        let (reply, replied) = oneshot::channel();
        let _ = self.0.try_send(Job::Flush(reply));
        async { drop(replied.await) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// This is a released format. It must open for ever, so never edit it.
    const VERSION_1: &str = r#"{"version":1}
{"time":"2026-01-01T00:00:00.000Z","kind":"backend","address":"192.0.2.11:6443","state":"dead","reason":null,"evidence":["a"]}
"#;

    fn states(dir: &Path) -> Vec<String> {
        read(dir).unwrap().into_iter().map(|change| change.state).collect()
    }

    #[test]
    fn a_file_that_is_torn_anywhere_loses_only_its_last_line() {
        let dir = tempfile::tempdir().unwrap();
        for length in 0..=VERSION_1.len() {
            fs::write(dir.path().join(FILE), &VERSION_1[..length]).unwrap();
            Appender { dir: dir.path().into(), room: 0 }.append(&Change::now("agent", None, &"started", None)).unwrap();
            let is_whole = length >= VERSION_1.len() - 1;
            assert_eq!(states(dir.path()), ["dead", "started"][usize::from(!is_whole)..], "{length}");
        }
    }

    #[test]
    fn the_last_thousand_are_kept_and_a_later_releases_file_is_left_alone() {
        let dir = tempfile::tempdir().unwrap();
        let (mut appender, path) = (Appender { dir: dir.path().into(), room: 0 }, dir.path().join(FILE));
        (0..3000).for_each(|number| appender.append(&Change::now("agent", None, &number, None)).unwrap());
        assert_eq!(states(dir.path()), Vec::from_iter((2000..3000).map(|number| number.to_string())));
        assert!(fs::read_to_string(&path).unwrap().lines().count() <= 1300);
        fs::write(&path, "{\"version\":2}\n").unwrap();
        appender.room = 0;
        assert!(appender.append(&Change::now("agent", None, &"started", None)).is_err());
        assert_eq!(fs::read_to_string(&path).unwrap(), "{\"version\":2}\n");
    }
}
