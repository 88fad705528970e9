//! Drawing the floating VIP's clients to this node: by an election on the LAN, by BGP, or by a route in a kernel table.
//!
//! That has a thread of its own, because a node that is slow to answer is taken for dead. What becomes of the
//! connections that arrive is the dataplanes' business.

pub mod bgp;
pub mod l2;
mod presence;
pub mod route;
mod routed;

use std::io;

use lb_core::{
    journal::Change,
    node::{FloatingEvent, Input, Topic},
    status::Status,
};
use lb_floating::Candidacy;
use tokio::sync::watch;

use self::{bgp::Speaker, route::KernelRoutes};
use crate::{
    config::{Announce, Config},
    control::schema::Floating,
    kube::access::ApiAccess,
    sys::thread::RuntimeThread,
};

pub enum FloatingReport {
    Status(Box<Floating>),
    /// The holder has stopped answering, and its apiserver has probably gone with it.
    HolderSilent,
}

/// Passes a status on only when it has changed.
struct Reporter {
    report: Box<dyn Fn(FloatingReport) + Send>,
    last: Option<Floating>,
}

impl Reporter {
    fn report_status(&mut self, status: Floating) {
        if self.last.as_ref() != Some(&status) {
            self.last = Some(status.clone());
            (self.report)(FloatingReport::Status(status.into()));
        }
    }
}

/// The agent's end of the announcer. Dropping it hands the address over.
pub struct FloatingVip {
    candidacy: watch::Sender<Candidacy>,
    /// This is None until the announcer has first reported.
    pub status: Option<Floating>,
    _thread: RuntimeThread,
}

impl FloatingVip {
    /// Returns None if there is no floating VIP. With `api`, an election keeps the Lease too.
    pub fn start(
        config: &Config,
        api: Option<ApiAccess>,
        report: impl Fn(FloatingReport) + Send + 'static,
    ) -> io::Result<Option<Self>> {
        let (floating, reporter) = (config.floating.clone(), Reporter { report: Box::new(report), last: None });
        let Some(blank) = Floating::new(&floating) else {
            // An earlier agent may have had one.
            tokio::task::spawn_blocking(move || presence::remove_leftovers(&floating));
            return Ok(None);
        };
        let (sender, candidacy) = watch::channel(Candidacy::new(&floating.vips, floating.announce != Announce::L2));
        let thread = RuntimeThread::start("floating")?;
        match floating.announce {
            Announce::L2 => thread.handle.spawn(l2::Candidate::new(config, blank, candidacy, api, reporter).run()),
            Announce::Bgp => thread.handle.spawn(routed::run(Speaker::start, floating, blank, candidacy, reporter)),
            Announce::Route => {
                thread.handle.spawn(routed::run(KernelRoutes::new, floating, blank, candidacy, reporter))
            }
        };
        Ok(Some(Self { candidacy: sender, status: None, _thread: thread }))
    }

    /// Passes the node's status on, and returns what the node must be told.
    pub fn follow(&self, status: &Status) -> Option<Input> {
        let mut candidacy = self.candidacy.borrow().clone();
        let event = candidacy.update(status);
        self.candidacy.send_if_modified(|current| std::mem::replace(current, candidacy.clone()) != candidacy);
        event.map(Input::Floating)
    }

    pub fn hand_over(&self) {
        if self.status.as_ref().is_some_and(|status| status.held) {
            self.candidacy.send_modify(|candidacy| candidacy.handovers = candidacy.handovers.wrapping_add(1));
        }
    }

    /// Logs what has changed and hands that to `record`. Returns what the node must be told.
    pub fn handle_report(&mut self, report: FloatingReport, mut record: impl FnMut(Change)) -> Vec<Input> {
        let FloatingReport::Status(status) = report else { return vec![Input::Floating(FloatingEvent::HolderSilent)] };
        let before = self.status.replace(*status.clone());
        let known = before.as_ref().map(Floating::changes).unwrap_or_default();
        for (kind, address, state, detail) in status.changes().into_iter().filter(|line| !known.contains(line)) {
            let has_problem = status.sessions.iter().any(|each| each.peer == address && each.problem.is_some());
            // Every session is down for a moment at the start.
            let is_past_start = before.is_some() || status.sessions.is_empty();
            let change = Change::new(kind, Some(address), state, Some(detail));
            change.log(has_problem || (kind != "peer" && status.problem.is_some() && is_past_start));
            record(change);
        }
        let standing = FloatingEvent::Standing {
            is_ready: status.is_ready(),
            is_held_elsewhere: status.is_held_elsewhere(before.is_some_and(|before| before.held)),
        };
        vec![Input::Floating(standing), Input::Warnings(Topic::Floating, status.warnings)]
    }
}
