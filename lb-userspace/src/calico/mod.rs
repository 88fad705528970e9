//! Keeps Calico's services-endpoint ConfigMap filled. Calico's installer dials that address before any CNI exists.

pub mod cluster;
pub mod decision;

use std::{net::SocketAddr, time::Duration};

use anyhow::Result;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Client, api::ListParams};
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use tracing::{info, warn};

use self::decision::{Calico, Decision, NAME, Policy};
use crate::discovery::api::{self, Access, changed};

/// Spreads a fleet's writes out, so that nearly all agents see the first one and make none.
const WRITE_JITTER_MS: u64 = 2000;
const VERIFY_AGAIN: Duration = Duration::from_secs(60);
const WITHOUT_RIGHTS: Duration = Duration::from_secs(600);

/// The VIPs whose paths are proved, and whether the proxy serves any of them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Offer {
    pub vips: Vec<SocketAddr>,
    pub proxied: bool,
}

pub struct Keeper<F> {
    access: Access,
    offer: watch::Receiver<Option<Offer>>,
    always: bool,
    tell: F,
    last_said: String,
    /// The map was deleted by `lbctl calico restore`.
    restored: bool,
    /// Agents with different VIPs must not overwrite each other for ever.
    replaced_a_peer: bool,
}

impl<F: Fn(String)> Keeper<F> {
    pub fn new(access: Access, offer: watch::Receiver<Option<Offer>>, always: bool, tell: F) -> Self {
        Self { access, offer, always, tell, last_said: String::new(), restored: false, replaced_a_peer: false }
    }

    pub async fn run(mut self) {
        while self.offer.borrow().is_none() {
            changed(&mut self.offer).await;
        }
        let mut access = self.access.clone();
        let mut failures = 0;
        loop {
            let started = Instant::now();
            let outcome = access.session(async |client| self.keep(client).await).await;
            failures = if started.elapsed() > Duration::from_secs(10) { 0 } else { failures + 1 };
            match outcome {
                Some(Err(error)) if matches!(api::status_of(&error), Some(401 | 403)) && failures > 2 => {
                    let hint = "if Calico needs it, run `lbctl calico publish` with an administrator's kubeconfig";
                    self.say(true, format!("these credentials may not keep Calico's {NAME} ConfigMap; {hint}"));
                    access.pause(WITHOUT_RIGHTS).await;
                }
                Some(Err(error)) if failures > 5 => {
                    self.say(true, format!("cannot keep {NAME}: {}", api::explain(&error)))
                }
                _ => {}
            }
            api::back_off(failures).await;
        }
    }

    fn say(&mut self, problem: bool, message: String) {
        if self.last_said != message {
            if problem {
                warn!("{message}")
            } else {
                info!("{message}")
            }
            (self.tell)(message.clone());
            self.last_said = message;
        }
    }

    /// Lasts as long as one watch, so how Calico is installed is looked at again every few minutes.
    async fn keep(&mut self, client: Client) -> Result<()> {
        let calico = cluster::detect(&client).await?;
        let (sender, mut seen) = watch::channel((None, false));
        let (maps, params) =
            (cluster::maps(&client, calico), ListParams::default().fields(&format!("metadata.name={NAME}")));
        let follow = api::follow(&maps, &params, |all: Vec<&ConfigMap>, deleted| {
            sender.send_replace((all.first().copied().cloned(), deleted.is_some_and(decision::is_restored)));
        });
        let react = async {
            changed(&mut seen).await;
            loop {
                let (map, deleted_by_restore) = seen.borrow_and_update().clone();
                self.restored = map.is_none() && (self.restored || deleted_by_restore);
                let retry = self.step(&client, calico, map, &seen).await?;
                tokio::select! {
                    () = changed(&mut seen) => {}
                    () = changed(&mut self.offer) => {}
                    () = sleep(VERIFY_AGAIN), if retry => {}
                }
            }
        };
        tokio::select! {
            result = follow => result,
            result = react => result,
        }
    }

    /// Says whether to try again later although nothing has changed.
    async fn step<T>(
        &mut self,
        client: &Client,
        calico: Calico,
        map: Option<ConfigMap>,
        seen: &watch::Receiver<T>,
    ) -> Result<bool> {
        let offer = self.offer.borrow_and_update().clone().unwrap_or_default();
        let policy = Policy { vips: offer.vips, always: self.always, create: offer.proxied, respect_restore: true };
        let peer_wrote = map.as_ref().is_some_and(decision::is_published);
        let vips = match decision::decide(&policy, calico, map.as_ref()) {
            Decision::Write(_) if self.restored => Err((false, format!("{NAME} was restored, and is left alone"))),
            Decision::Write(_) if peer_wrote && self.replaced_a_peer => {
                Err((true, format!("agents with other VIPs also write {NAME}")))
            }
            Decision::Write(vips) => Ok(vips),
            Decision::Fine(message) => Err((false, message)),
            Decision::Report(message) => Err((true, message)),
        };
        let Ok(vips) = vips.map_err(|(problem, message)| self.say(problem, message)) else { return Ok(false) };
        sleep(Duration::from_millis(fastrand::u64(..WRITE_JITTER_MS))).await;
        // The operator may have arrived since the watch began, and under it a write restarts calico-node everywhere.
        if seen.has_changed()? {
            return Ok(true);
        }
        anyhow::ensure!(
            cluster::detect(client).await?.namespace() == calico.namespace(),
            "Calico's installation changed"
        );
        let credentials = self.access.credentials.borrow().clone();
        let backends: Vec<_> =
            self.access.plan.borrow().iter().filter(|entry| entry.works()).map(|entry| entry.address).collect();
        let verified = cluster::verify(&vips, &backends, credentials.as_ref().and_then(|c| c.authority.as_ref())).await;
        let Ok((host, port)) = verified.map_err(|error| self.say(true, format!("{NAME} is not written: {error:#}")))
        else {
            return Ok(true);
        };
        if !seen.has_changed()? {
            match cluster::publish(client, calico, map.as_ref(), &host, port).await {
                Ok(message) => {
                    self.replaced_a_peer |= peer_wrote;
                    self.say(true, message);
                }
                Err(error) if api::status_of(&error) == Some(409) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(true)
    }
}
