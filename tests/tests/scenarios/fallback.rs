//! Kernels that refuse eBPF, and neighbours that get in its way.

use std::fs;

use anyhow::{Context, Result, ensure};
use lb_lab::{Agent, LOOPBACK_VIP, Lab, Load, PACKET_VIP, Restriction, eventually};
use nix::sys::signal::Signal;

use crate::common::*;

crate::scenarios![
    each_refusal_is_explained_and_leaves_nothing_attached,
    a_rejected_program_is_explained_in_the_verifiers_own_words,
    four_capabilities_are_enough,
    without_a_bpffs_ebpf_ends_with_the_process,
    switching_dataplanes_leaves_nothing_stale,
];

fn nothing_is_attached(agent: &Agent) -> Result<()> {
    // Where bpf(2) is denied, a link goes a moment after its pin.
    eventually("the hooks to be empty", || {
        same((cgroup_programs(agent.lab)?.len(), tc_programs(&agent.host, "eth0")?), (0, [0, 0]))?;
        same(agent.host.sh("ip route show proto 164; ip neigh show nud permanent")?, "")?;
        same(
            agent
                .host
                .sh(&format!("bpftool cgroup show {}/elsewhere 2> /dev/null || true", agent.lab.cgroup.display()))?
                .trim(),
            "",
        )
    })
}

fn each_refusal_is_explained_and_leaves_nothing_attached(lab: &Lab) -> Result<()> {
    let server = stand_ins(lab, 1)?.remove(0);
    let elsewhere = lab.cgroup.join("elsewhere");
    fs::create_dir(&elsewhere)?;
    let (own, denied) = (&lab.cgroup, |errno| Some(Restriction::DenyBpf(errno)));
    let (loopback, both) = (&[LOOPBACK_VIP][..], &[LOOPBACK_VIP, PACKET_VIP][..]);
    let firewall = "nft 'table inet wall { chain out { type filter hook output priority 0; oifname eth0 ip daddr 198.51.100.1 drop; }; }'";
    let cases = [
        (denied(libc::EPERM), own, both, ["map creation failed with EPERM", "seccomp"]),
        (denied(libc::EACCES), own, both, ["map creation failed with EACCES", "seccomp"]),
        (denied(libc::ENOSYS), own, both, ["map creation failed with ENOSYS", "seccomp"]),
        (denied(libc::ENOMEM), own, both, ["map creation failed with ENOMEM", "free some"]),
        (
            Some(Restriction::Capabilities(&[])),
            own,
            loopback,
            ["failed with EPERM", "grant the capabilities BPF, NET_ADMIN"],
        ),
        (
            Some(Restriction::Capabilities(&["bpf", "perfmon", "net_raw"])),
            own,
            loopback,
            ["program load failed with EPERM", "grant the capabilities NET_ADMIN"],
        ),
        (
            Some(Restriction::After("umount -l -a -t cgroup2".into())),
            own,
            loopback,
            ["attach failed with ENOENT", "mount the host's cgroup2"],
        ),
        (None, &lab.dir, loopback, ["is not a cgroup2 directory", "--cgroup"]),
        (None, &elsewhere, loopback, ["self-test failed with ECONNREFUSED", "--cgroup must name"]),
        (Some(Restriction::After(firewall.into())), own, &both[1..], ["self-test failed", "firewall"]),
    ];
    for (index, (restriction, cgroup, vips, expected)) in cases.into_iter().enumerate() {
        let mut agent =
            lab.agent(&lab.node(&format!("case{index}"))?, vips, &[server.host.address()])?.flag("--dataplane=ebpf");
        (agent.restriction, agent.cgroup) = (restriction, cgroup.clone());
        agent.launch()?;
        same(agent.process.as_mut().context("not started")?.wait()?.code(), Some(1))?;
        expected.iter().try_for_each(|part| has(&agent.log(), part))?;
        nothing_is_attached(&agent)?;

        agent.flags.pop();
        agent.start()?;
        // The firewall breaks only tc's path, so there the connect hook stands in.
        let has_hook = expected.contains(&"firewall");
        let reason = agent.wait_vip(if has_hook { "socket" } else { "proxy" }, "serving")?;
        expected.iter().try_for_each(|part| has(&reason, part).and(has(&agent.log(), part)))?;
        vips.iter().try_for_each(|&vip| lab.connect(&agent.host, vip)?.check())?;
        if has_hook {
            eventually("tc to be left", || same(tc_programs(&agent.host, "eth0")?, [0, 0]))?;
        } else {
            nothing_is_attached(&agent)?;
        }
        // It would try eBPF again during the later cases.
        agent.stop(Signal::SIGTERM)?;
    }
    Ok(())
}

fn a_rejected_program_is_explained_in_the_verifiers_own_words(lab: &Lab) -> Result<()> {
    const FRAME_POINTER: u8 = 10;
    let (server, node) = stand_in(lab)?;
    let mut agent = lab.agent(&node, &[LOOPBACK_VIP], &[server.host.address()])?;
    agent.bin_dir = with_patched_programs(lab, |instruction| instruction[1] = FRAME_POINTER)?;
    agent.start()?;
    has(&agent.wait_vip("proxy", "serving")?, "the verifier says: frame pointer is read only")?;
    has(&String::from_utf8(agent.lbctl_command("status")?.output()?.stdout)?, "program load failed")
}

fn four_capabilities_are_enough(lab: &Lab) -> Result<()> {
    let servers = stand_ins(lab, 2)?;
    let (node, seeds, vips) = (lab.node("node")?, addresses(&servers), [LOOPBACK_VIP, PACKET_VIP]);
    let four = Restriction::Capabilities(&["bpf", "net_admin", "perfmon", "net_raw"]);
    let mut agent = lab.agent(&node, &vips, &seeds)?.flag("--dataplane=ebpf").restricted(four).started()?;
    let mut held =
        agent.steered(seeds[0], || vips.iter().map(|&vip| lab.connect(&node, vip)).collect::<Result<Vec<_>>>())?;
    agent.stop(Signal::SIGKILL)?;
    agent.start()?;
    let _fault = lab.silence(&servers[0].host)?;
    held.iter_mut().try_for_each(was_reset)
}

fn without_a_bpffs_ebpf_ends_with_the_process(lab: &Lab) -> Result<()> {
    let (server, node) = stand_in(lab)?;
    let mut agent = lab.agent(&node, &[LOOPBACK_VIP, PACKET_VIP], &[server.host.address()])?;
    agent.pin_dir = lab.dir.join("plain");
    agent.start()?;
    agent.wait_vip("socket", "serving")?;
    agent.process()?.wait_for_log("forwarding will end with this process")?;
    has(&agent.lbctl("status")?, "forwarding will end with this process")?;
    lab.connect(&node, PACKET_VIP)?.check()?;
    agent.stop(Signal::SIGTERM)?;
    nothing_is_attached(&agent)
}

fn switching_dataplanes_leaves_nothing_stale(lab: &Lab) -> Result<()> {
    let (server, node) = stand_in(lab)?;
    let vips = [LOOPBACK_VIP, PACKET_VIP];
    let mut agent = lab.agent(&node, &vips, &[server.host.address()])?.flag("--dataplane=auto").started()?;
    for restriction in [None, Some(Restriction::DenyBpf(libc::EPERM))] {
        let loads = vips.map(|vip| Load::connects(&node, vip, 100));
        agent.stop(Signal::SIGTERM)?;
        agent.flags[1] = if restriction.is_some() { "--dataplane=auto" } else { "--dataplane=proxy" }.into();
        agent.restriction = restriction;
        agent.start()?;
        agent.wait_vip("proxy", "serving")?;
        nothing_is_attached(&agent)?;
        loads.into_iter().try_for_each(|load| same(load?.finish().refused, 0))?;

        agent.stop(Signal::SIGKILL)?;
        (agent.flags[1], agent.restriction) = ("--dataplane=auto".into(), None);
        agent.start()?;
        has(&agent.lbctl("status")?, "packet     serving")?;
        vips.iter().try_for_each(|&vip| lab.connect(&node, vip)?.check())?;
        ensure!(!node.sh("ip addr; ss -Hltn")?.contains("198.51.100.1"), "the proxy's address is still there");
    }
    Ok(())
}
