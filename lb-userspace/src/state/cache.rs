//! What the agent remembers across restarts and reboots: `cache.json` in the state directory.

use std::{
    fs::{self, File},
    io::{self, Write},
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::mpsc,
    thread,
};

use anyhow::{Context, Result, ensure};
use lb_core::backends::membership::Cache;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tracing::warn;

use crate::sys::read_small;

const VERSION: u32 = 1;
pub const FILE: &str = "cache.json";
pub const TEMPORARY: &str = "cache.json.new";

#[derive(Serialize)]
struct Stored<'a> {
    version: u32,
    #[serde(flatten)]
    cache: &'a Cache,
}

/// What a file has beside the cache. The two are read apart, because `flatten` cannot read a number that is a key.
#[derive(Deserialize)]
struct Extras {
    version: u32,
    /// A file may name a drain only here, with no terms.
    #[serde(default)]
    drained: Vec<SocketAddr>,
}

fn parse(bytes: &[u8]) -> Result<Cache> {
    let Extras { version, drained } = serde_json::from_slice(bytes)?;
    ensure!(version == VERSION, "its format is version {version}, and this release reads version {VERSION}");
    let mut cache: Cache = serde_json::from_slice(bytes)?;
    for backend in drained {
        cache.drain_terms.entry(backend).or_default();
    }
    Ok(cache)
}

/// The cache as stored, or an empty one where there is no file.
pub fn read(dir: &Path) -> Result<Cache> {
    let path = dir.join(FILE);
    match read_small(&path) {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
            Ok(Cache::default())
        }
        bytes => bytes
            .map_err(Into::into)
            .and_then(|bytes| parse(&bytes))
            .with_context(|| format!("cannot read {}", path.display())),
    }
}

/// Replaces the file in one step, so that neither a crash nor a reader ever finds half of it.
pub fn write(dir: &Path, cache: &Cache) -> Result<()> {
    let (path, temporary) = (dir.join(FILE), dir.join(TEMPORARY));
    let replace = || -> io::Result<()> {
        let mut file = File::create(&temporary)?;
        file.write_all(&serde_json::to_vec_pretty(&Stored { version: VERSION, cache })?)?;
        file.sync_all()?;
        fs::rename(&temporary, &path)?;
        File::open(dir)?.sync_all()
    };
    replace().with_context(|| format!("cannot write {}", path.display()))
}

/// Writes on a thread of its own, because a slow disk must not delay a failover.
pub struct Writer(mpsc::Sender<(Cache, oneshot::Sender<Result<(), String>>)>);

impl Writer {
    pub fn start(dir: PathBuf) -> io::Result<Self> {
        let (sender, requests) = mpsc::channel();
        let writer = Self(sender);
        thread::Builder::new().name("cache".into()).spawn(move || {
            let mut was_failing = false;
            while let Ok((mut newest, first)) = requests.recv() {
                let mut replies = vec![first];
                for (cache, reply) in requests.try_iter() {
                    newest = cache;
                    replies.push(reply);
                }
                let result = write(&dir, &newest).map_err(|error| format!("{error:#}"));
                if let (Err(error), false) = (&result, was_failing) {
                    warn!("{error}; after a reboot only the seeds will be known");
                }
                was_failing = result.is_err();
                for reply in replies {
                    let _ = reply.send(result.clone());
                }
            }
        })?;
        Ok(writer)
    }

    /// Queues the write at once. The future ends when it is on the disk.
    pub fn save(&self, cache: Cache) -> impl Future<Output = Result<(), String>> + use<> {
        let (reply, replied) = oneshot::channel();
        let _ = self.0.send((cache, reply));
        async { replied.await.unwrap_or_else(|_| Err("the cache's writer has stopped".into())) }
    }
}

#[cfg(test)]
mod tests {
    use lb_core::model::{Binding, Disconnect, Drain};

    use super::*;

    /// This is a released format. It must open for ever, so never edit it.
    const VERSION_1: &str = r#"{"version": 1, "backends": {"192.0.2.11:6443": 0, "[2001:db8::12]:6443": 7200},
        "drained": ["192.0.2.11:6443"], "own_apiserver": "loopback"}"#;

    #[test]
    fn version_1_opens_whole_and_survives_a_rewrite() {
        let cache = parse(VERSION_1.as_bytes()).unwrap();
        let (first, second) = ("192.0.2.11:6443".parse().unwrap(), "[2001:db8::12]:6443".parse().unwrap());
        let expected = Cache {
            backends: [(first, 0), (second, 7200)].into(),
            drain_terms: [(first, Default::default())].into(),
            own_apiserver: Binding::Loopback,
            ..Cache::default()
        };
        assert_eq!(cache, expected);
        let dir = tempfile::tempdir().unwrap();
        write(dir.path(), &cache).unwrap();
        assert_eq!(read(dir.path()).unwrap(), expected);
    }

    #[test]
    fn every_field_is_read_back() {
        let backend = "192.0.2.11:6443".parse().unwrap();
        let drain = |reason: &str| Drain {
            since: Some(1),
            until: Some(2),
            disconnect: Some(Disconnect { id: 7, spread_seconds: 8 }),
            reason: Some(reason.into()),
            cordoned: Some("cp1".into()),
        };
        // No field is left to its default, so that a new one must be added here.
        let cache = Cache {
            backends: [(backend, 60)].into(),
            own_apiserver: Binding::Loopback,
            drain_terms: [(backend, drain("the node's"))].into(),
            cluster_drains: [(backend, drain("the cluster's"))].into(),
            former_drains: [(backend, drain("a former one"))].into(),
            disconnected: [u32::MAX].into(),
            rebalanced: [(u32::MAX, 3)].into(),
        };
        let dir = tempfile::tempdir().unwrap();
        write(dir.path(), &cache).unwrap();
        assert_eq!(read(dir.path()).unwrap(), cache);
    }

    #[test]
    fn a_newer_format_is_named() {
        let error = parse(br#"{"version": 2, "backends": []}"#).unwrap_err();
        assert!(error.to_string().contains("version 2"), "{error}");
    }

    #[test]
    fn every_truncation_is_an_error_and_no_mutation_panics() {
        assert!((0..VERSION_1.len()).all(|len| parse(&VERSION_1.as_bytes()[..len]).is_err()));
        let mut rng = fastrand::Rng::with_seed(1);
        assert!(
            (0..5000).filter(|_| parse(&crate::mutation::mutated(VERSION_1.as_bytes(), &mut rng)).is_err()).count() > 0
        );
    }

    #[test]
    fn a_reader_never_sees_half_a_file() {
        let dir = tempfile::tempdir().unwrap();
        let cache = parse(VERSION_1.as_bytes()).unwrap();
        write(dir.path(), &cache).unwrap();
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| (0..100).for_each(|_| write(dir.path(), &cache).unwrap()));
            while !writer.is_finished() {
                assert_eq!(read(dir.path()).unwrap(), cache);
            }
        });
    }
}
