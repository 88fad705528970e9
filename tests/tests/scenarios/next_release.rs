//! Upgrading a running node to a release that has other programs and other maps.

use std::net::TcpStream;

use anyhow::{Result, ensure};
use lb_lab::{Agent, Cluster, LOOPBACK_VIP, Lab, Load, PACKET_VIP, StandIn, built};
use nix::sys::signal::Signal;

use crate::common::*;

crate::scenarios![
    new_programs_and_new_layouts_keep_every_connection,
    installed_from_git_without_llvm_both_programs_work,
];

/// `cargo xtask test` makes a next release, whose flow records have one more field, and installs it from git.
const NEXT: &str = "next/bin";

fn installed_from_git_without_llvm_both_programs_work(lab: &Lab) -> Result<()> {
    let cluster = Cluster::start(lab, 1, &[])?;
    let mut agent =
        lab.agent(&lab.node("node")?, &[LOOPBACK_VIP, PACKET_VIP], &cluster.addresses())?.flag("--dataplane=ebpf");
    agent.bin_dir = built(NEXT)?;
    agent.start()?;
    agent.vips.iter().try_for_each(|&vip| kubectl_works(lab, &agent.host, vip))?;
    has(&agent.lbctl("status")?, "198.51.100.1:6443  packet     serving")
}

/// The hashes of the instructions on the connect hook and on tc egress.
fn tags(agent: &Agent) -> Result<Vec<String>> {
    let script = format!(
        "{{ bpftool cgroup show {} | awk '/lb_connect4/ {{ print $1 }}'; tc filter show dev eth0 egress | grep -o ' id [0-9]*' | cut -c5-
           for link in {}/packet/link_lb_egress*; do [ ! -e $link ] || bpftool link show pinned $link | grep -o 'prog [0-9]*' | cut -c6-; done
         }} | while read id; do bpftool prog show id $id | grep -o 'tag [0-9a-f]*'; done",
        agent.cgroup.display(),
        agent.pin_dir.display()
    );
    Ok(agent.host.sh(&script)?.lines().map(Into::into).collect())
}

fn new_programs_and_new_layouts_keep_every_connection(lab: &Lab) -> Result<()> {
    let servers = stand_ins(lab, 2)?;
    let (node, seeds, vips) = (lab.node("node")?, addresses(&servers), [LOOPBACK_VIP, PACKET_VIP]);
    let mut agent = lab.agent(&node, &vips, &seeds)?.flag("--dataplane=ebpf").started()?;
    let mut held =
        agent.steered(seeds[0], || vips.iter().map(|&vip| lab.connect(&node, vip)).collect::<Result<Vec<_>>>())?;
    let loads = vips.map(|vip| [Load::requests(lab, &node, vip, 30), Load::connects(&node, vip, 300)]);
    for (release, version) in [(with_patched_programs(lab, |instruction| instruction[4] += 1)?, 2), (built(NEXT)?, 3)] {
        let (before, busy) = (tags(&agent)?, node.enter(|| Ok(TcpStream::connect(PACKET_VIP)?))?);
        agent.stop(Signal::SIGTERM)?;
        agent.bin_dir = release;
        std::thread::scope(|scope| {
            let upgrade = scope.spawn(|| agent.start());
            while !upgrade.is_finished() {
                StandIn::echo(&busy, 64 << 10)?;
            }
            lb_lab::join(upgrade)
        })?;
        let after = tags(&agent)?;
        ensure!(after.len() == 2 && after[0] != before[0] && after[1] != before[1], "{before:?} became {after:?}");
        let pins = node.sh(&format!("cd {}; echo */lb_flows*", agent.pin_dir.display()))?;
        same(pins, format!("packet/lb_flows_v{version} socket/lb_flows_v{version}\n"))?;
        check_all(&mut held)?;
    }
    loads.into_iter().flatten().try_for_each(|load| load?.finish().ensure_flawless())?;
    // Their records came along too, or they could not be reset.
    let _fault = lab.silence(&servers[0].host)?;
    held.iter_mut().try_for_each(was_reset)
}
