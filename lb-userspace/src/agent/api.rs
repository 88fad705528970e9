//! The tasks that use the cluster's API, and what they are told by the loop.

use std::{collections::BTreeMap, net::SocketAddr};

use lb_core::{
    calico::ProvenVips,
    frontends::endpoint::{Event, Lookup},
    model::{Drain, PlanEntry},
    node::{Input, Topic},
};
use tokio::{
    sync::{mpsc, oneshot, watch},
    task::spawn_local,
};

use super::message::{Inbox, Message};
use crate::{
    config::{CalicoMode, Config, Discovery, InterceptTarget, Switch},
    intercept,
    kube::{
        access::{ApiAccess, changed},
        calico::keeper::Keeper,
        cordon,
        credentials::{CredentialSource, CurrentCredentials},
        drains, endpoints, events, service,
    },
};

pub struct ApiLinks {
    pub credentials: CurrentCredentials,
    pub known_hosts: watch::Sender<Vec<String>>,
    pub plan: watch::Sender<Vec<PlanEntry>>,
    /// These are the addresses that `--intercept` stands for.
    pub endpoints: watch::Sender<Vec<SocketAddr>>,
    pub proven_vips: watch::Sender<Option<ProvenVips>>,
    pub outages: mpsc::Sender<events::Outage>,
}

impl ApiLinks {
    pub fn start(
        config: &Config,
        source: Option<CredentialSource>,
        former_drains: &BTreeMap<SocketAddr, Drain>,
        inbox: &Inbox,
    ) -> Self {
        let (current, credentials) = watch::channel(None);
        let (outages, to_publish) = mpsc::channel(16);
        let links = Self {
            credentials,
            known_hosts: watch::Sender::new(config.known_hosts()),
            plan: watch::Sender::default(),
            endpoints: watch::Sender::default(),
            proven_vips: watch::Sender::default(),
            outages,
        };
        let (was_read, first_read) = oneshot::channel();
        for (endpoint, target) in config.intercept.iter().enumerate() {
            let report = lookup_reporter(inbox, endpoint);
            match target {
                InterceptTarget::Given(seed) => drop(spawn_local(intercept::follow(seed.clone(), true, report))),
                InterceptTarget::Auto if source.is_none() => report(Lookup::Failed(intercept::NO_CREDENTIALS.into())),
                InterceptTarget::Auto => {}
            }
        }
        let Some(source) = source else { return links };
        tokio::spawn(source.with_known_hosts(config.known_hosts()).follow(
            current,
            links.known_hosts.subscribe(),
            was_read,
        ));
        spawn_local(events::publish(links.access(), to_publish));
        let (config, mut access, inbox) = (config.clone(), links.access(), inbox.clone());
        let (proven_vips, former_drains) = (links.proven_vips.subscribe(), former_drains.clone());
        spawn_local(async move {
            let _ = first_read.await;
            start_users(&config, &access, proven_vips, former_drains, &inbox);
            loop {
                let server = access.credentials.borrow_and_update().as_ref().and_then(|loaded| loaded.server.clone());
                inbox.send(Input::Credentials(server));
                changed(&mut access.credentials).await;
            }
        });
        links
    }

    pub fn access(&self) -> ApiAccess {
        ApiAccess::new(self.credentials.clone(), self.plan.subscribe(), self.endpoints.subscribe())
    }
}

fn lookup_reporter(inbox: &Inbox, endpoint: usize) -> impl Fn(Lookup) + use<> {
    inbox.reporter(move |lookup| Input::Endpoint(Event::LookedUp { endpoint, lookup }))
}

fn start_users(
    config: &Config,
    access: &ApiAccess,
    proven_vips: watch::Receiver<Option<ProvenVips>>,
    former_drains: BTreeMap<SocketAddr, Drain>,
    inbox: &Inbox,
) {
    let warn = inbox.reporter(|warnings| Input::Warnings(Topic::Drains, warnings));
    spawn_local(drains::follow(
        access.clone(),
        drains::ORDERS,
        inbox.reporter(Input::Drains),
        inbox.reporter(Input::ClusterRebalances),
        warn,
    ));
    if config.drain_on_cordon == Switch::On {
        spawn_local(cordon::keep(access.clone(), inbox.reporter(|warnings| Input::Warnings(Topic::Cordon, warnings))));
    }
    if !former_drains.is_empty() {
        spawn_local(drains::follow(access.clone(), drains::FORMER, inbox.reporter(Input::FormerDrains), drop, drop));
        spawn_local(drains::migrate_if_allowed(access.clone(), former_drains));
    }
    if config.discovery == Discovery::Auto {
        spawn_local(endpoints::follow(access.clone(), inbox.reporter(Message::Input)));
        // With `--pods off` its address still shows which clients are not protected.
        spawn_local(service::follow(access.clone(), inbox.reporter(Input::Service)));
    }
    if config.calico != CalicoMode::Never {
        let (always, report) = (config.calico == CalicoMode::Always, inbox.reporter(Message::CalicoSummary));
        spawn_local(Keeper::new(access.clone(), proven_vips, always, report).run());
    }
    if let Some(endpoint) = config.intercept.iter().position(|target| *target == InterceptTarget::Auto) {
        spawn_local(intercept::follow_auto(
            access.clone(),
            config.kubeconfig.is_some(),
            lookup_reporter(inbox, endpoint),
        ));
    }
}
