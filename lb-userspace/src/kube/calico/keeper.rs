//! Keeps Calico's services-endpoint ConfigMap filled. Calico's installer dials that address before any CNI exists.

use std::{net::SocketAddr, time::Duration};

use anyhow::Result;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Client, runtime::watcher};
use lb_core::calico::{self as decision, Decision, Installation, Memory, NAME, ProvenVips};
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use tracing::{info, warn};

use super::config_map::{self, contents};
use crate::kube::{
    access::{ApiAccess, changed, explain, status_of},
    watch::{Backoff, follow},
};

/// This spreads a fleet's writes out, so that nearly all agents see the first one and make none.
const WRITE_JITTER_MS: u64 = 2000;
const VERIFY_INTERVAL: Duration = Duration::from_secs(60);
/// How long it is, in seconds, until the way in which Calico is installed is looked at again.
const DETECT_INTERVAL: std::ops::Range<u64> = 200..290;
const LONGEST_PAUSE_WHEN_DENIED: Duration = Duration::from_secs(600);

enum Severity {
    Info,
    Warning,
}

pub struct Keeper<F> {
    access: ApiAccess,
    proven: watch::Receiver<Option<ProvenVips>>,
    always: bool,
    /// This gets each new summary, for the status.
    report: F,
    last_summary: String,
    installation: Option<Installation>,
    memory: Memory,
}

impl<F: Fn(String)> Keeper<F> {
    pub fn new(access: ApiAccess, proven: watch::Receiver<Option<ProvenVips>>, always: bool, report: F) -> Self {
        Self {
            access,
            proven,
            always,
            report,
            last_summary: String::new(),
            installation: None,
            memory: Memory::default(),
        }
    }

    pub async fn run(mut self) {
        while self.proven.borrow().is_none() {
            changed(&mut self.proven).await;
        }
        let (mut access, mut backoff) = (self.access.clone(), Backoff::new());
        loop {
            let started = Instant::now();
            let outcome = access.session(async |client| self.keep(client).await).await;
            if started.elapsed() > Duration::from_secs(10) {
                backoff.reset();
            }
            match outcome {
                Some(Err(error)) if matches!(status_of(&error), Some(401 | 403)) && backoff.failures() >= 3 => {
                    self.summarise_denial();
                    access.pause(backoff.pause_when_denied(LONGEST_PAUSE_WHEN_DENIED)).await;
                }
                Some(Err(error)) if backoff.failures() >= 5 => {
                    self.summarise(Severity::Warning, format!("cannot keep {NAME}: {}", explain(&error)));
                }
                _ => {}
            }
            backoff.wait().await;
        }
    }

    fn summarise_denial(&mut self) {
        if self.installation == Some(Installation::Absent) && !self.always {
            return self.summarise(Severity::Info, decision::NOT_INSTALLED.into());
        }
        let needs = format!("forbidden: needs list, watch, create and update on Calico's ConfigMap {NAME}");
        let hint = "if Calico needs it, run `lbctl calico publish` with an administrator's kubeconfig";
        self.summarise(Severity::Warning, format!("{needs}; {hint}"));
    }

    fn summarise(&mut self, severity: Severity, summary: String) {
        if self.last_summary != summary {
            match severity {
                Severity::Info => info!("{summary}"),
                Severity::Warning => warn!("{summary}"),
            }
            (self.report)(summary.clone());
            self.last_summary = summary;
        }
    }

    async fn keep(&mut self, client: Client) -> Result<()> {
        let calico = config_map::detect(&client).await?;
        self.installation = Some(calico);
        let (sender, mut seen) = watch::channel((None, false));
        let selector = watcher::Config::default().fields(&format!("metadata.name={NAME}"));
        let watch = follow(config_map::api(&client, calico), selector, |all: Vec<&ConfigMap>, deleted| {
            let deleted_by_restore = deleted.is_some_and(|map| decision::is_restored(&contents(map)));
            sender.send_replace((all.first().copied().cloned(), deleted_by_restore));
        });
        let react = async {
            changed(&mut seen).await;
            loop {
                let (map, deleted_by_restore) = seen.borrow_and_update().clone();
                self.memory.handle_map(map.is_some(), deleted_by_restore);
                let retry = self.reconcile(&client, calico, map, &seen).await?;
                tokio::select! {
                    () = changed(&mut seen) => {}
                    () = changed(&mut self.proven) => {}
                    () = sleep(VERIFY_INTERVAL), if retry => {}
                }
            }
        };
        tokio::select! {
            result = watch => result,
            result = react => result,
            () = sleep(Duration::from_secs(fastrand::u64(DETECT_INTERVAL))) => Ok(()),
        }
    }

    /// Returns true if it should run again later although nothing has changed.
    async fn reconcile<T>(
        &mut self,
        client: &Client,
        calico: Installation,
        map: Option<ConfigMap>,
        seen: &watch::Receiver<T>,
    ) -> Result<bool> {
        let proven = self.proven.borrow_and_update().clone().unwrap_or_default();
        let (severity, summary) =
            match self.memory.decide(proven, self.always, calico, map.as_ref().map(contents).as_ref()) {
                Decision::Write(vips) => return self.write(client, calico, map, &vips, seen).await.map(|()| true),
                Decision::Fine(summary) => (Severity::Info, summary),
                Decision::Report(summary) => (Severity::Warning, summary),
            };
        self.summarise(severity, summary);
        Ok(false)
    }

    async fn write<T>(
        &mut self,
        client: &Client,
        calico: Installation,
        map: Option<ConfigMap>,
        vips: &[SocketAddr],
        seen: &watch::Receiver<T>,
    ) -> Result<()> {
        sleep(Duration::from_millis(fastrand::u64(..WRITE_JITTER_MS))).await;
        if seen.has_changed()? {
            return Ok(());
        }
        // The operator may have arrived since the watch began, and under it a write restarts calico-node everywhere.
        let now = config_map::detect(client).await?;
        anyhow::ensure!(now == calico || !(now.is_operator() || calico.is_operator()), "Calico's installation changed");
        let credentials = self.access.credentials.borrow().clone();
        let authority = credentials.as_ref().and_then(|credentials| credentials.authority.as_deref());
        let backends: Vec<_> =
            self.access.plan.borrow().iter().filter(|entry| entry.works()).map(|entry| entry.address).collect();
        match config_map::verify(vips, &backends, authority).await {
            Err(error) => self.summarise(Severity::Warning, format!("{NAME} is not written: {error:#}")),
            Ok(_) if seen.has_changed()? => {}
            Ok((host, port)) => match config_map::publish(client, calico, map.as_ref(), &host, port).await {
                Ok(summary) => {
                    self.memory.handle_write(map.as_ref().map(contents).as_ref());
                    self.summarise(Severity::Warning, summary);
                }
                // Another agent wrote first.
                Err(error) if status_of(&error) == Some(409) => {}
                Err(error) => return Err(error),
            },
        }
        Ok(())
    }
}
