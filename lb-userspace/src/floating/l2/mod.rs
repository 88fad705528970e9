//! Announcing the floating VIP on a layer 2 network, by ARP or IPv6 neighbour discovery.

mod candidate;
mod frames;
mod second;
mod session;
mod socket;

use std::{
    fs,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use lb_floating::election::{Asker, Mac};
use tokio::time::timeout;

use self::{
    frames::{Incoming, Outgoing},
    socket::LanSocket,
};
use crate::sys::address::{self, Lan};

pub(super) use self::candidate::Candidate;

/// The interface for each address. A pair has the same one, since one election decides for both.
pub fn find_lans(vips: &[SocketAddr], interface: Option<&str>) -> Result<Vec<Lan>, String> {
    let lans = vips.iter().map(|vip| address::lan(vip.ip(), interface)).collect::<Result<Vec<_>, _>>()?;
    match &lans[..] {
        [first, second] if first.ifindex != second.ifindex => {
            Err(format!("its addresses are on {} and on {}, but must share one interface", first.name, second.name))
        }
        _ => Ok(lans),
    }
}

/// What is wrong with an address that kube-proxy has put on every node for a Service, if anything is.
pub fn shared_address_problem(ip: IpAddr, lan: &Lan) -> Option<String> {
    let ignores_nothing = |name: &str| {
        fs::read_to_string(format!("/proc/sys/net/ipv4/conf/{name}/arp_ignore")).is_ok_and(|value| value.trim() == "0")
    };
    (ip.is_ipv4() && ignores_nothing("all") && ignores_nothing(&lan.name)).then(|| {
        format!(
            "a Service shares {ip}, so every node answers ARP for it: set ipvs.strictARP in kube-proxy's configuration"
        )
    })
}

/// The MAC address that answers for `vip`, if any does within a second.
pub async fn who_has(vip: SocketAddr, lan: Lan) -> Result<Option<Mac>, String> {
    let socket = LanSocket::open(vip, lan)?;
    for _ in 0..5 {
        socket
            .send(Outgoing::Probe(Asker::default()))
            .map_err(|error| format!("cannot send on {}: {error}", socket.lan.name))?;
        let answer = async {
            loop {
                if let Incoming::Answered(mac) | Incoming::Announced(mac) = socket.recv().await {
                    return mac;
                }
            }
        };
        if let Ok(mac) = timeout(Duration::from_millis(200), answer).await {
            return Ok(Some(mac));
        }
    }
    Ok(None)
}
