//! How a node stands, whether that counts as ready, and what an operator should be warned of.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use crate::{
    balance::Choice,
    coverage::Coverage,
    frontends::{
        endpoint::EndpointStatus,
        service::{PodsState, PodsStatus},
        vip::VipStatus,
    },
    model::{DiscoveryMethod, Drain, DrainScope, EndpointState, Member, MemberStatus, PlanEntry, VipState},
};

#[derive(Clone, Debug)]
pub struct Status {
    pub ready: bool,
    pub vips: Vec<VipStatus>,
    pub endpoints: Vec<EndpointStatus>,
    /// This has no part in `ready`: kubelet must not depend on netfilter.
    pub pods: PodsStatus,
    pub clients: Coverage,
    /// These are the plan's backends, and then those that have left it but may have connections.
    pub backends: Vec<BackendStatus>,
    pub warnings: Vec<String>,
    /// The connections of an earlier agent's programs cannot be seen until those are adopted.
    pub sees_every_connection: bool,
    /// The eBPF programs are pinned, and so outlive the agent.
    pub can_pin: bool,
    pub discovery: Option<DiscoveryMethod>,
    /// How long ago the cluster's list was last known to be current. It is None where no list is expected.
    pub sync_age: Option<Duration>,
    pub watches_drains: bool,
    /// How often the clients of this node's own apiserver were found to be better off elsewhere.
    pub own_apiserver_resets: u32,
    /// This is [`crate::balance::Load::seed`].
    pub rounding_seed: u32,
}

#[derive(Clone, Debug)]
pub struct BackendStatus {
    pub entry: PlanEntry,
    pub member: Member,
    pub sources: Vec<&'static str>,
    pub drains: Vec<(DrainScope, Drain)>,
    pub choice: Choice,
}

/// The certificate that a backend last showed a probe.
#[derive(Clone, Debug)]
pub struct SeenCertificate {
    pub fingerprint: u64,
    /// These are the VIPs' addresses that it does not name.
    pub unnamed: Vec<IpAddr>,
}

impl Status {
    /// Whether the dataplanes' counts tell how many clients each apiserver has. A connection to what may be a balancer
    /// can end at any of them.
    pub fn trusts_counts(&self, counts: &BTreeMap<SocketAddr, u64>) -> bool {
        let mut balancers = self.backends.iter().filter(|each| each.member.status == MemberStatus::KubeconfigServer);
        self.sees_every_connection
            && self.pods.state != PodsState::Unproven
            && !balancers.any(|balancer| counts.get(&balancer.entry.address) > Some(&0))
    }
}

/// An endpoint that is left alone works, but one that is undecided may yet be intercepted.
pub fn is_ready(vips: &[VipStatus], endpoints: &[EndpointStatus], plan: &[PlanEntry]) -> bool {
    plan.iter().any(PlanEntry::works)
        && vips.iter().all(|vip| vip.ready)
        && endpoints.iter().all(|endpoint| endpoint.state != EndpointState::Unproven)
}

pub fn certificate_warning(
    vip: &VipStatus,
    plan: &[PlanEntry],
    certificates: &BTreeMap<SocketAddr, SeenCertificate>,
) -> Option<String> {
    let ip = vip.address.ip();
    let usable = plan.iter().filter(|entry| entry.weight > 0 && vip.dataplane.can_forward(vip.address, entry.address));
    let seen = usable.filter_map(|entry| certificates.get_key_value(&entry.address));
    let (lacking, naming): (Vec<_>, Vec<_>) = seen.partition(|(_, certificate)| certificate.unnamed.contains(&ip));
    if lacking.is_empty() || !vip.installed || vip.state == VipState::Yielded {
        return None;
    }
    let lacking: Vec<_> = lacking.iter().map(|(backend, _)| backend.to_string()).collect();
    let whose = match naming.is_empty() {
        true => "the apiservers' certificates do not".to_owned(),
        false => format!("the certificate of {} does not", lacking.join(" and of ")),
    };
    Some(format!("{whose} name {ip}, so clients will reject it: add {ip} to apiServer.certSANs"))
}
