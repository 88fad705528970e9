//! Each backend's prober, and the certificate that it was last shown.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

use lb_core::{
    backends::pool::Event,
    model::Time,
    node::{Input, Topic},
    status::SeenCertificate,
};
use tokio::{
    sync::{Notify, mpsc},
    task::JoinSet,
};

use super::{
    message::{Inbox, Message},
    metrics::Metrics,
};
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

pub struct Probers {
    inbox: Inbox,
    credentials: CurrentCredentials,
    metrics: Metrics,
    vips: Vec<SocketAddr>,
    running: BTreeMap<SocketAddr, Running>,
    chains: BTreeMap<SocketAddr, Chain>,
}

impl Probers {
    pub fn new(inbox: Inbox, credentials: CurrentCredentials, metrics: Metrics, vips: Vec<SocketAddr>) -> Self {
        Self { inbox, credentials, metrics, vips, running: BTreeMap::new(), chains: BTreeMap::new() }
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
            Input::Backend(backend, Event::NewConnectionProbed { started, outcome: probe.await })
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

    pub fn forget(&mut self, backend: SocketAddr) {
        self.close(backend);
        self.chains.remove(&backend);
        self.metrics.forget_backend(backend);
    }

    pub fn handle_report(&mut self, backend: SocketAddr, report: ProbeReport, now: Time) -> Input {
        // A report may arrive after its backend was forgotten.
        let is_known = self.running.contains_key(&backend);
        match report {
            ProbeReport::Certificates(chain) => {
                let input = self.describe(backend, &chain);
                self.chains.extend(is_known.then_some((backend, chain)));
                input
            }
            ProbeReport::TlsProblem(problem) => {
                let warning = problem.map(|problem| format!("backend {backend}: {problem}"));
                Input::Warnings(Topic::Tls(backend), Vec::from_iter(warning))
            }
            ProbeReport::Evidence(event) => {
                if let Event::Probed { started, outcome, .. } = &event
                    && is_known
                    && outcome.connected()
                {
                    self.metrics.observe_probe(backend, now.saturating_sub(*started));
                }
                Input::Backend(backend, event)
            }
        }
    }

    /// Reports again which of the VIPs each certificate names.
    pub fn set_vips(&mut self, vips: Vec<SocketAddr>) {
        self.vips = vips;
        self.chains.iter().for_each(|(&backend, chain)| self.inbox.send(self.describe(backend, chain)));
    }

    fn describe(&self, backend: SocketAddr, chain: &Chain) -> Input {
        let unnamed = self.vips.iter().map(SocketAddr::ip).filter(|&ip| chain.hosts_for(ip).is_empty()).collect();
        Input::Certificate(backend, SeenCertificate { fingerprint: chain.fingerprint(), unnamed })
    }
}
