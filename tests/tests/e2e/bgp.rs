//! The manual's recipe for a new cluster whose endpoint is announced by BGP, with a real router.

use anyhow::Result;
use lb_lab::{
    Console, Daemon, FLOATING_VIP, Lab, Neighbour, PACKET_VIP, Router, eventually, in_parallel, manual, same,
};

use crate::{
    cluster::{Cluster, WORKER, is_clean},
    say,
};

const PAGE: &str = "docs/kubeadm.md";
const ALL: [usize; 4] = [0, 1, 2, WORKER];
const PASSWORD: &str = "open-sesame";

pub fn run(lab: &Lab, daemon: Daemon, forward: &str) -> Result<()> {
    let ([on_control_plane], [on_worker]) = (manual::blocks(PAGE, "Over BGP")?, manual::blocks(PAGE, "Workers")?);
    let ([configuration, init], [reset]) =
        (manual::blocks(PAGE, "Creating the cluster")?, manual::blocks(PAGE, "Resetting a node")?);
    let endpoint = PACKET_VIP.to_string();
    let [on_worker, configuration] =
        [on_worker, configuration].map(|text| text.replace(&FLOATING_VIP.to_string(), &endpoint));
    let on_control_plane = format!(
        "mkdir /etc/apiserver-lb; echo {PASSWORD} > /etc/apiserver-lb/bgp-password\n{}",
        on_control_plane.replace("masquerade", forward)
    );

    // BIRD does not listen while its bridge has no port.
    let mut cluster = Cluster::boot(lab)?;
    let router = Router::new(lab, &[])?;
    let neighbour =
        |number| Neighbour { ip: [192, 0, 2, number].into(), asn: 64_501, password: Some(PASSWORD), multihop: false };
    let _speaker = router.speak(daemon, &[11, 12, 13].map(neighbour), "")?;
    let leads_to = |nodes: &[u8]| {
        eventually(&format!("the route to lead to {nodes:?}"), || same(router.next_hops(PACKET_VIP.ip())?, nodes))?;
        eventually("ten answers in a row", || {
            router.client.sh(&format!("for _ in $(seq 10); do curl -fskm 5 https://{endpoint}/readyz; done"))
        })
    };

    in_parallel(&ALL, |&index| {
        cluster.machines[index].sh(if index == WORKER { &on_worker } else { &on_control_plane })
    })?;
    cluster.create(&configuration, &init)?;
    cluster.wait_until_intercepted(&ALL, &endpoint)?;
    leads_to(&[11, 12, 13])?;

    cluster.cut_power(0)?;
    leads_to(&[12, 13])?;
    cluster.program_a_service_in_time()?;
    cluster.machines[0].power_on()?;
    cluster.wait_until_whole()?;
    leads_to(&[11, 12, 13])?;

    say("kubeadm reset on cp3");
    cluster.machines[2].sh(&reset)?;
    is_clean(&cluster.machines[2])?;
    leads_to(&[11, 12]).map(drop)
}
