//! Taking new settings while the agent runs.

use std::time::Duration;

use anyhow::{Result, ensure};
use lb_core::node::{Input, Topic};
use tokio::{signal::unix::Signal, time::timeout};
use tracing::info;

use super::{
    Agent, log,
    message::{Inbox, Message},
};
use crate::{
    config::{Config, Discovery, Settings},
    kube::credentials::CredentialSource,
    state::cache,
    sys::{read_small, thread::blocking},
};

/// A file must read the same twice, this far apart. An editor may have written half of it, and half can be valid.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Reads the settings, and checks that they lead to a backend.
pub fn load(Settings { flags, dirs }: Settings) -> Result<Config> {
    let config = Config::load(flags, dirs)?;
    let cached = || cache::read(&config.dirs.state).is_ok_and(|cache| !cache.backends.is_empty());
    let discoverable = config.discovery == Discovery::Auto && (CredentialSource::find(None).is_some() || cached());
    ensure!(
        !config.seeds.is_empty() || config.kubeconfig.is_some() || discoverable,
        "no backend to start from: expected --backend HOST[:PORT] or --kubeconfig FILE"
    );
    Ok(config)
}

/// Sends the settings after each SIGHUP, and whenever their file has changed.
pub async fn follow(settings: Settings, mut hangups: Signal, inbox: Inbox) {
    let Some(path) = settings.path() else {
        while hangups.recv().await.is_some() {
            info!("SIGHUP changes nothing, because the agent was started without --config");
        }
        return;
    };
    let read = || {
        let path = path.to_owned();
        async { blocking(move || Ok(read_small(&path)?)).await.ok() }
    };
    let (mut last_read, mut loaded) = (None, None);
    loop {
        let is_asked = timeout(POLL_INTERVAL, hangups.recv()).await.is_ok();
        let is_steady = last_read.replace(read().await) == last_read;
        if is_asked || (is_steady && loaded != last_read) {
            let settings = settings.clone();
            let config = blocking(move || load(settings).map(Box::new)).await;
            // Loading reads the file again, and a write may have begun just before.
            if Some(read().await) == last_read {
                loaded.clone_from(&last_read);
                inbox.send(Message::Settings(config));
            }
        }
    }
}

impl Agent {
    pub(super) fn handle_new_settings(&mut self, new: Result<Box<Config>>) {
        let problem = match new.and_then(|new| Ok((self.config.reloaded(&new)?, new))) {
            Err(error) => Some(format!("the new settings cannot be used, so the old ones stay in force: {error:#}")),
            Ok((config, new)) => {
                let ignored = config.differences(&new).join(", ");
                self.apply_settings(config);
                (!ignored.is_empty()).then(|| format!("these settings have changed, but need a restart: {ignored}"))
            }
        };
        if problem.is_some() && problem != self.recorder.settings_problem {
            self.recorder.record_agent("unchanged", problem.clone());
        }
        self.recorder.settings_problem.clone_from(&problem);
        self.tell(Input::Warnings(Topic::Settings, Vec::from_iter(problem)));
    }

    fn apply_settings(&mut self, config: Config) {
        let before = std::mem::replace(&mut self.config, config);
        let changed = before.differences(&self.config).join(", ");
        if changed.is_empty() {
            return;
        }
        log::set_level(self.config.log_level);
        info!("reloaded the settings: {changed}");
        self.recorder.record_agent("reloaded", Some(changed));
        self.probers.set_vips(self.config.vips());
        if before.known_hosts() != self.config.known_hosts() {
            self.api.known_hosts.send_replace(self.config.known_hosts());
        }
        self.tell(Input::Reloaded(self.config.for_node().into()));
    }
}
