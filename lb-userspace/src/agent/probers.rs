//! Each backend's prober, and what its certificate was last seen to name.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use lb_core::{
    model::{Member, Time},
    pool::Event,
};
use tokio::{
    sync::{Notify, mpsc},
    task::JoinSet,
};

use super::message::{Inbox, Message};
use crate::{
    kube::{credentials::CurrentCredentials, tls::Chain},
    probe::{ProbeReport, Reporter, new_connection, readyz::Prober, syn},
};

struct Running {
    requests: mpsc::UnboundedSender<(&'static str, Time)>,
    ask_for_ack: Arc<Notify>,
    /// Dropping the task closes the connection.
    _task: JoinSet<()>,
}

struct SeenCertificate {
    chain: Chain,
    /// These are the VIPs' addresses that it does not name.
    unnamed: Vec<IpAddr>,
}

pub struct Probers {
    inbox: Inbox,
    credentials: CurrentCredentials,
    vips: Vec<IpAddr>,
    running: BTreeMap<SocketAddr, Running>,
    certificates: BTreeMap<SocketAddr, SeenCertificate>,
    tls_problems: BTreeMap<SocketAddr, String>,
}

impl Probers {
    pub fn new(inbox: Inbox, credentials: CurrentCredentials, vips: Vec<IpAddr>) -> Self {
        Self {
            inbox,
            credentials,
            vips,
            running: BTreeMap::new(),
            certificates: BTreeMap::new(),
            tls_problems: BTreeMap::new(),
        }
    }

    fn reporter(&self, backend: SocketAddr) -> Reporter {
        Arc::new(self.inbox.reporter(move |report| Message::Probe(backend, report)))
    }

    pub fn probe(&mut self, backend: SocketAddr, path: &'static str, now: Time) {
        let report = self.reporter(backend);
        let running = self.running.entry(backend).or_insert_with(|| {
            let prober = Prober::new(backend, self.credentials.clone(), report);
            let ((requests, received), ask_for_ack) = (mpsc::unbounded_channel(), prober.ask_for_ack.clone());
            Running { requests, ask_for_ack, _task: JoinSet::from_iter([prober.run(received)]) }
        });
        // A prober runs for as long as its sender is kept.
        let _ = running.requests.send((path, now));
    }

    pub fn probe_new_connection(&self, backend: SocketAddr, with_request: bool, started: Time) {
        let probe =
            new_connection::probe(backend, with_request, self.credentials.borrow().clone(), self.reporter(backend));
        self.inbox.spawn(async move {
            Message::Probe(backend, ProbeReport::Evidence(Event::NewConnectionProbed { started, outcome: probe.await }))
        });
    }

    pub fn send_syn(&self, backend: SocketAddr, sent: Time) {
        let report = self.reporter(backend);
        tokio::spawn(async move {
            if let Some(accepted) = syn::probe(backend).await {
                report(ProbeReport::Evidence(Event::SynAnswered { sent, accepted }));
            }
        });
    }

    pub fn ask_for_ack(&self, backend: SocketAddr) {
        if let Some(running) = self.running.get(&backend) {
            running.ask_for_ack.notify_one();
        }
    }

    pub fn close(&mut self, backend: SocketAddr) {
        self.running.remove(&backend);
    }

    pub fn retain(&mut self, members: &[Member]) {
        let is_member = |address: &SocketAddr| members.iter().any(|member| member.address == *address);
        self.running.retain(|address, _| is_member(address));
        self.certificates.retain(|address, _| is_member(address));
        self.tls_problems.retain(|address, _| is_member(address));
    }

    pub fn record_tls_problem(&mut self, backend: SocketAddr, problem: Option<String>) {
        match problem {
            Some(problem) => self.tls_problems.insert(backend, problem),
            None => self.tls_problems.remove(&backend),
        };
    }

    pub fn tls_warnings(&self) -> impl Iterator<Item = String> {
        self.tls_problems.iter().map(|(backend, problem)| format!("backend {backend}: {problem}"))
    }

    /// Returns true if the backend showed another certificate before.
    pub fn record_certificate(&mut self, backend: SocketAddr, chain: Chain) -> bool {
        let fingerprint = chain.fingerprint();
        let unnamed = self.vips.iter().copied().filter(|&ip| chain.hosts_for(ip).is_empty()).collect();
        let before = self.certificates.insert(backend, SeenCertificate { chain, unnamed });
        before.is_some_and(|before| before.chain.fingerprint() != fingerprint)
    }

    pub fn set_vips(&mut self, vips: Vec<IpAddr>) {
        self.vips = vips;
        for (backend, seen) in std::mem::take(&mut self.certificates) {
            self.record_certificate(backend, seen.chain);
        }
    }

    /// Whether the backend's certificate names `ip`, or None if no certificate of it has been seen.
    pub fn certificate_names(&self, backend: SocketAddr, ip: IpAddr) -> Option<bool> {
        self.certificates.get(&backend).map(|seen| !seen.unnamed.contains(&ip))
    }
}
