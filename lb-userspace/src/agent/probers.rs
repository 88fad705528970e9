//! Each backend's prober, and what its certificate was last seen to name.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
};

use lb_core::{
    model::{Member, Time},
    pool::Event,
};
use tokio::{sync::mpsc, task::JoinSet};

use super::message::{Inbox, Message};
use crate::{
    kube::{credentials::CurrentCredentials, tls::Chain},
    probe::{
        readyz::{ProbeReport, Prober},
        syn,
    },
};

pub struct Probers {
    inbox: Inbox,
    credentials: CurrentCredentials,
    /// Dropping a prober's task closes its connection.
    running: BTreeMap<SocketAddr, (mpsc::UnboundedSender<Time>, JoinSet<()>)>,
    /// These are the VIPs' addresses that each backend's certificate does not name.
    unnamed: BTreeMap<SocketAddr, Vec<IpAddr>>,
}

impl Probers {
    pub fn new(inbox: Inbox, credentials: CurrentCredentials) -> Self {
        Self { inbox, credentials, running: BTreeMap::new(), unnamed: BTreeMap::new() }
    }

    pub fn probe(&mut self, backend: SocketAddr, now: Time) {
        let (requests, _) = self.running.entry(backend).or_insert_with(|| {
            let ((requests, received), mut task) = (mpsc::unbounded_channel(), JoinSet::new());
            let report = self.inbox.reporter(move |report| Message::Probe(backend, report));
            task.spawn(Prober::new(backend, self.credentials.clone(), report).run(received));
            (requests, task)
        });
        // A prober runs for as long as its sender is kept.
        let _ = requests.send(now);
    }

    pub fn send_syn(&self, backend: SocketAddr, sent: Time) {
        let inbox = self.inbox.clone();
        tokio::spawn(async move {
            if let Some(accepted) = syn::probe(backend).await {
                inbox.send(Message::Probe(backend, ProbeReport::Evidence(Event::SynAnswered { sent, accepted })));
            }
        });
    }

    pub fn close(&mut self, backend: SocketAddr) {
        self.running.remove(&backend);
    }

    pub fn retain(&mut self, members: &[Member]) {
        let is_member = |address: &SocketAddr| members.iter().any(|member| member.address == *address);
        self.running.retain(|address, _| is_member(address));
        self.unnamed.retain(|address, _| is_member(address));
    }

    pub fn record_certificate(&mut self, backend: SocketAddr, chain: &Chain, vips: impl Iterator<Item = IpAddr>) {
        self.unnamed.insert(backend, vips.filter(|&ip| chain.hosts_for(ip).is_empty()).collect());
    }

    /// Whether the backend's certificate names `ip`, or None if no certificate of it has been seen.
    pub fn certificate_names(&self, backend: SocketAddr, ip: IpAddr) -> Option<bool> {
        self.unnamed.get(&backend).map(|unnamed| !unnamed.contains(&ip))
    }
}
