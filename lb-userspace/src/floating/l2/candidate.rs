//! Runs the election on the LAN, and answers for the floating VIP while this node has it.

use std::time::Duration;

use lb_core::model::AddressOwner;
use lb_floating::{
    Candidacy,
    election::{Action, Eligibility, Event, Mac, format_mac},
};
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep, sleep_until},
};

use super::{find_lans, frames::Outgoing, second::SecondAddress, session::ElectionSession};
use crate::{
    config::{Config, FloatingConfig},
    control::schema::Floating,
    floating::{
        FloatingReport, Reporter,
        presence::{self, RENEW_INTERVAL},
    },
    kube::{
        access::{ApiAccess, changed},
        lease,
    },
};

/// How often the interface is looked up again, and an election that could not start is retried.
const INTERFACE_CHECK_INTERVAL: Duration = Duration::from_secs(2);

pub struct Candidate {
    config: FloatingConfig,
    interface: Option<String>,
    candidacy: watch::Receiver<Candidacy>,
    /// This has the node's MAC address while it is the holder.
    holding: watch::Sender<Option<Mac>>,
    lease_holders: mpsc::UnboundedReceiver<Mac>,
    /// These have been carried out.
    handovers: u32,
    /// This is the status of a node that takes no part.
    blank: Floating,
    reporter: Reporter,
}

impl Candidate {
    pub(in crate::floating) fn new(
        config: &Config,
        blank: Floating,
        candidacy: watch::Receiver<Candidacy>,
        api: Option<ApiAccess>,
        reporter: Reporter,
    ) -> Self {
        let (holding, (sender, lease_holders)) = (watch::Sender::new(None), mpsc::unbounded_channel());
        if let Some(access) = api {
            tokio::task::spawn_local(lease::keep(access, holding.subscribe(), sender));
        }
        let (config, interface) = (config.floating.clone(), config.interface.clone());
        Self { config, interface, candidacy, holding, lease_holders, handovers: 0, blank, reporter }
    }

    pub async fn run(mut self) {
        presence::remove_leftovers(&self.config);
        loop {
            let result = self.run_election().await;
            self.holding.send_replace(None);
            if let Err(problem) = result {
                self.reporter.report_status(Floating { problem: Some(problem), ..self.blank.clone() });
                sleep(INTERFACE_CHECK_INTERVAL).await;
            }
        }
    }

    fn status(&self, session: &ElectionSession) -> Floating {
        let ElectionSession { election, socket, peers, .. } = session;
        let own_address = Some(socket.lan.source).filter(|ip| !ip.is_unspecified());
        Floating {
            held: election.holds(),
            holder: election.holder().map(format_mac),
            holder_address: if election.holds() {
                own_address
            } else {
                election.holder().and_then(|mac| peers.address_of(mac))
            },
            is_alone: election.is_alone(),
            interface: Some(socket.lan.name.clone()),
            ..self.blank.clone()
        }
    }

    /// Runs for as long as the interface stays as it is.
    async fn run_election(&mut self) -> Result<(), String> {
        let mut session =
            ElectionSession::open(&self.config, find_lans(&self.config.vips, self.interface.as_deref())?)?;
        let mut check_at = Instant::now() + INTERFACE_CHECK_INTERVAL;
        loop {
            self.perform_due_actions(&mut session)?;
            if Instant::now() >= check_at {
                check_at = Instant::now() + INTERFACE_CHECK_INTERVAL;
                if !session.update_lans(find_lans(&self.config.vips, self.interface.as_deref())?) {
                    return Ok(());
                }
            }
            let wake_at = (session.started + session.election.deadline()).min(Instant::now() + RENEW_INTERVAL);
            tokio::select! {
                () = session.receive() => {}
                Some(holder) = self.lease_holders.recv() => session.handle_event(Event::Lease(holder)),
                () = changed(&mut self.candidacy) => {}
                () = sleep_until(wake_at) => {}
            }
        }
    }

    fn perform_due_actions(&mut self, session: &mut ElectionSession) -> Result<(), String> {
        let Candidacy { addresses, handovers, .. } = self.candidacy.borrow_and_update().clone();
        // No probe finds an address that is on this node.
        if addresses.iter().any(|address| address.other_owner == Some(AddressOwner::Unknown)) {
            return Err("another program has put the address on this node".into());
        }
        let eligibility = addresses.iter().map(|address| address.eligibility).reduce(Eligibility::with);
        session.handle_event(Event::Eligibility(eligibility.unwrap_or_default()));
        session.handle_event(Event::HasAddress(!session.socket.lan.source.is_unspecified()));
        let mut warnings = session.check_shared_addresses(&addresses);
        if std::mem::replace(&mut self.handovers, handovers) != handovers {
            session.handle_event(Event::HandOver);
        }
        let actions = session.election.poll(session.started.elapsed());
        // An address that expired during a stall must not come back before the node knows that it has no successor.
        if !session.election.is_checking() {
            session.place_addresses(&addresses)?;
        }
        let own_mac = (session.election.holds() && !session.election.is_alone()).then_some(session.socket.lan.mac);
        self.holding.send_if_modified(|holding| std::mem::replace(holding, own_mac) != own_mac);
        for action in actions {
            match action {
                Action::Probe { asker } => session.send(Outgoing::Probe(asker)),
                Action::TcpPing(mac) => session.send_tcp_ping(mac),
                Action::AskWitnesses => session.ask_witnesses(),
                Action::Announce => session.send(Outgoing::Announce),
                Action::Resign => session.send(Outgoing::Resign),
                Action::ReadLease => self.holding.send_modify(|_| {}),
                Action::SuspectBackends => (self.reporter.report)(FloatingReport::HolderSilent),
            }
        }
        session.answer_askers();
        warnings.extend(session.second.as_ref().and_then(SecondAddress::warning));
        self.reporter.report_status(Floating { warnings, ..self.status(session) });
        Ok(())
    }
}
