//! Holding the floating VIP: runs the election on the LAN, and answers for the address while this node has it.
//!
//! It has a thread of its own, because a holder that is slow to answer is taken for dead. What becomes of the
//! connections that arrive is the dataplanes' business.

pub mod l2;
mod session;

use std::{io, net::SocketAddr, time::Duration};

use lb_core::election::{Action, Eligibility, Event, Mac, format_mac};
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep, sleep_until},
};

use self::{
    l2::Outgoing,
    session::{ElectionSession, RENEW_INTERVAL},
};
use crate::{
    control::schema::Floating,
    kube::{
        access::{ApiAccess, changed},
        lease,
    },
    sys::{
        address::{self, VipAddress},
        thread::RuntimeThread,
    },
};

/// How often the interface is looked up again, and an election that could not start is retried.
const INTERFACE_CHECK_INTERVAL: Duration = Duration::from_secs(2);

/// What the rest of the agent tells the election.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Candidacy {
    pub eligibility: Eligibility,
    /// A process takes the connections, so the holder needs the address on the node. eBPF needs it not to be there.
    pub needs_address: bool,
    /// How often an operator has asked for a handover.
    pub handovers: u32,
}

pub enum ElectionReport {
    Status(Floating),
    /// The holder has stopped answering, and its apiserver has probably gone with it.
    HolderSilent,
}

/// Takes part in the election for as long as the returned thread is kept. With `api`, it keeps the Lease too.
pub fn start(
    vip: SocketAddr,
    interface: Option<String>,
    candidacy: watch::Receiver<Candidacy>,
    api: Option<ApiAccess>,
    report: impl Fn(ElectionReport) + Send + 'static,
) -> io::Result<RuntimeThread> {
    let (holding, (sender, lease_holders)) = (watch::Sender::new(None), mpsc::unbounded_channel());
    if let Some(access) = api {
        tokio::task::spawn_local(lease::keep(access, holding.subscribe(), sender));
    }
    let candidate =
        Candidate { vip, interface, candidacy, holding, lease_holders, handovers: 0, reported: None, report };
    let thread = RuntimeThread::start("election")?;
    thread.handle.spawn(candidate.run());
    Ok(thread)
}

struct Candidate<F> {
    vip: SocketAddr,
    interface: Option<String>,
    candidacy: watch::Receiver<Candidacy>,
    /// This has the node's MAC address while it is the holder.
    holding: watch::Sender<Option<Mac>>,
    lease_holders: mpsc::UnboundedReceiver<Mac>,
    /// These have been carried out.
    handovers: u32,
    reported: Option<Floating>,
    report: F,
}

impl<F: Fn(ElectionReport)> Candidate<F> {
    async fn run(mut self) {
        // What a killed agent left would look like another program's. If this fails, the address expires.
        let _ = VipAddress::remove_all(|address| address.ip != self.vip.ip());
        loop {
            let result = self.run_election().await;
            self.holding.send_replace(None);
            if let Err(problem) = result {
                self.report_status(None, Some(problem));
                sleep(INTERFACE_CHECK_INTERVAL).await;
            }
        }
    }

    fn report_status(&mut self, session: Option<&ElectionSession>, problem: Option<String>) {
        let status = Floating {
            address: self.vip,
            held: session.is_some_and(|session| session.election.holds()),
            holder: session.and_then(|session| session.election.holder()).map(format_mac),
            holder_address: session.and_then(|session| match session.election.holder()? {
                _ if session.election.holds() => Some(session.socket.lan.source).filter(|ip| !ip.is_unspecified()),
                mac => session.peers.address_of(mac),
            }),
            is_alone: session.is_some_and(|session| session.election.is_alone()),
            interface: session.map(|session| session.socket.lan.name.clone()),
            problem,
        };
        if self.reported.as_ref() != Some(&status) {
            self.reported = Some(status.clone());
            (self.report)(ElectionReport::Status(status));
        }
    }

    /// Runs for as long as the interface stays as it is.
    async fn run_election(&mut self) -> Result<(), String> {
        let ip = self.vip.ip();
        let mut session = ElectionSession::open(self.vip, address::lan(ip, self.interface.as_deref())?)?;
        let mut check_at = Instant::now() + INTERFACE_CHECK_INTERVAL;
        loop {
            self.perform_due_actions(&mut session)?;
            if Instant::now() >= check_at {
                check_at = Instant::now() + INTERFACE_CHECK_INTERVAL;
                let lan = address::lan(ip, self.interface.as_deref())?;
                // Without an address the node can no longer knock, and must forget who answered knocks.
                let essence = |lan: &address::Lan| (lan.ifindex, lan.mac, lan.source.is_unspecified());
                if essence(&lan) != essence(&session.socket.lan) {
                    return Ok(());
                }
                session.socket.lan = lan;
            }
            let wake_at = (session.started + session.election.deadline()).min(Instant::now() + RENEW_INTERVAL);
            tokio::select! {
                message = session.socket.recv() => session.handle_message(message),
                Some(holder) = self.lease_holders.recv() => session.handle_event(Event::Lease(holder)),
                () = changed(&mut self.candidacy) => {}
                () = sleep_until(wake_at) => {}
            }
        }
    }

    fn perform_due_actions(&mut self, session: &mut ElectionSession) -> Result<(), String> {
        let candidacy = *self.candidacy.borrow_and_update();
        session.handle_event(Event::Eligibility(candidacy.eligibility));
        if std::mem::replace(&mut self.handovers, candidacy.handovers) != candidacy.handovers {
            session.handle_event(Event::HandOver);
        }
        session.check_address_is_free()?;
        let actions = session.election.poll(session.started.elapsed());
        let holds = session.election.holds();
        // An address that expired during a stall must not come back before the node knows that it has no successor.
        if !session.election.is_checking() {
            session.set_address_on_node(holds && candidacy.needs_address)?;
        }
        let own_mac = (holds && !session.election.is_alone()).then_some(session.socket.lan.mac);
        self.holding.send_if_modified(|holding| std::mem::replace(holding, own_mac) != own_mac);
        for action in actions {
            match action {
                Action::Probe { as_eligible } => session.send(Outgoing::Probe { as_eligible }),
                Action::Knock(mac) => session.knock(mac),
                Action::AskWitnesses => session.ask_witnesses(),
                Action::Announce => session.send(Outgoing::Announce),
                Action::Resign => session.send(Outgoing::Resign),
                Action::ReadLease => self.holding.send_modify(|_| {}),
                Action::SuspectBackends => (self.report)(ElectionReport::HolderSilent),
            }
        }
        session.answer_askers();
        self.report_status(Some(session), None);
        Ok(())
    }
}
