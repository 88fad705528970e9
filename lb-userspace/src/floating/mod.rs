//! Drawing the floating VIP's clients to this node: by an election on the LAN, by BGP, or by a route in a kernel table.
//!
//! That has a thread of its own, because a node that is slow to answer is taken for dead. What becomes of the
//! connections that arrive is the dataplanes' business.

pub mod bgp;
pub mod l2;
mod presence;
pub mod route;
mod routed;

use std::{io, net::SocketAddr};

use lb_core::{
    election::Eligibility,
    model::{AddressOwner, Dataplane},
    routing::Route,
};
use tokio::sync::watch;

use self::{bgp::Speaker, route::KernelRoutes};
use crate::{
    config::{Announce, Config, FloatingConfig},
    control::schema::Floating,
    kube::access::ApiAccess,
    sys::thread::RuntimeThread,
};

/// What the rest of the agent tells the announcer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Candidacy {
    /// These are in the order of `--floating-vip`.
    pub addresses: Vec<AddressState>,
    /// How often an operator has asked for a handover.
    pub handovers: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AddressState {
    pub vip: SocketAddr,
    pub dataplane: Dataplane,
    /// Pinned programs and an apiserver go on serving without the agent. Nothing else does.
    pub ends_with_agent: bool,
    pub other_owner: Option<AddressOwner>,
    /// An election goes by the first of these, and the other announcers by the second.
    pub eligibility: Eligibility,
    pub route: Route,
}

impl Candidacy {
    pub fn new(config: &FloatingConfig) -> Self {
        let address = |&vip| AddressState {
            vip,
            dataplane: Dataplane::Local,
            ends_with_agent: false,
            other_owner: None,
            eligibility: Eligibility::Ineligible,
            route: Route::default(),
        };
        Self { addresses: config.vips.iter().map(address).collect(), handovers: 0 }
    }
}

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

/// Announces the floating VIP for as long as the returned thread is kept. With `api`, an election keeps the Lease too.
pub fn start(
    config: &Config,
    candidacy: watch::Receiver<Candidacy>,
    api: Option<ApiAccess>,
    report: impl Fn(FloatingReport) + Send + 'static,
) -> io::Result<Option<RuntimeThread>> {
    let (floating, reporter) = (config.floating.clone(), Reporter { report: Box::new(report), last: None });
    let Some(blank) = Floating::new(&floating) else {
        // An earlier agent may have had one.
        tokio::task::spawn_blocking(move || presence::remove_leftovers(&floating));
        return Ok(None);
    };
    let thread = RuntimeThread::start("floating")?;
    match floating.announce {
        Announce::L2 => thread.handle.spawn(l2::Candidate::new(config, blank, candidacy, api, reporter).run()),
        Announce::Bgp => thread.handle.spawn(routed::run(Speaker::start, floating, blank, candidacy, reporter)),
        Announce::Route => thread.handle.spawn(routed::run(KernelRoutes::new, floating, blank, candidacy, reporter)),
    };
    Ok(Some(thread))
}
