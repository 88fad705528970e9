//! What the kernel allows, found by trying it, and who else is on our hooks.

use aya::programs::ProgramInfo;

use super::{CheckResult, Findings, processes};
use crate::{
    config::{Config, DataplaneChoice, IngressHook},
    control::schema::{CoveredCgroup, Status},
    dataplane::{
        ebpf::{
            failure::{During, Failure, Restrictions, Step},
            links::Links,
            load::load,
            pins,
        },
        packet, socket,
    },
    host::cgroup::Cgroup,
    sys::{
        bpf::{self, AttachType},
        diag,
        filter::Filter,
        network,
    },
};

pub fn check(config: &Config, installed: Option<&Status>, findings: &mut Findings) {
    if config.dataplane == DataplaneChoice::Proxy {
        return findings.add(CheckResult::Skip, "eBPF", "--dataplane proxy needs none of it");
    }
    let vips = config.vips();
    let severity = |needed: bool| {
        if needed && config.dataplane == DataplaneChoice::Ebpf { CheckResult::Fail } else { CheckResult::Warn }
    };
    let (loopback, other) =
        (vips.iter().any(|vip| vip.ip().is_loopback()), vips.iter().any(|vip| !vip.ip().is_loopback()));

    match Restrictions::read().missing_capabilities.as_slice() {
        [] => findings.add(CheckResult::Ok, "capabilities", "BPF, NET_ADMIN, PERFMON and NET_RAW"),
        missing => findings.add(
            CheckResult::Warn,
            "capabilities",
            format!("eBPF and its resets need {}: run as root, or grant them", missing.join(", ")),
        ),
    }
    match pins::check_bpffs(&config.dirs.pins) {
        Ok(()) => findings.add(CheckResult::Ok, "bpffs", config.dirs.pins.display()),
        Err(error) => findings.add(
            CheckResult::Warn,
            "bpffs",
            format!("{error:#}, so forwarding ends with the agent: mount -t bpf bpf /sys/fs/bpf"),
        ),
    }
    let cgroup = socket::open_cgroup(config.cgroup.as_deref());
    match &cgroup {
        Ok(cgroup) => {
            let in_use = installed.and_then(|status| status.agent.as_ref()?.covered_cgroup.as_ref());
            check_coverage(cgroup, in_use, findings);
            other_programs_on_cgroup(cgroup, findings);
        }
        Err(failure) => findings.add(severity(loopback), "cgroup2", failure),
    }
    let mut feature = |name, needed, result: Result<&str, Failure>| match result {
        Ok(detail) => findings.add(CheckResult::Ok, name, detail),
        Err(failure) => findings.add(severity(needed), name, failure),
    };
    // With no VIP in their plan the programs change nothing, and they are gone when their links are dropped.
    let socket = load(&socket::object(), None).and_then(|loaded| match &cgroup {
        Ok(cgroup) => socket::attach(cgroup, &loaded.programs, &mut Links::new(None), &[])
            .during(Step::Attach)
            .map(|_| "maps, programs and cgroup links work"),
        Err(_) => Ok("maps and programs load"),
    });
    feature("eBPF socket", loopback, socket);
    let packet = load(&packet::object(!config.floating.vips.is_empty(), false), None);
    let loads = packet.is_ok();
    feature("eBPF packet", other, packet.map(|_| "maps and tc programs load"));
    if loads {
        let wanted = other && config.ingress_hook != IngressHook::Tc;
        feature("eBPF XDP", wanted, load(&packet::object(false, true), None).map(|_| "the program loads"));
    }
    match diag::listeners() {
        Ok(_) => findings.add(CheckResult::Ok, "sock_diag", "sockets can be listed"),
        Err(error) => findings.add(
            CheckResult::Warn,
            "sock_diag",
            format!("{error}; resets on a loopback VIP need it: load tcp_diag"),
        ),
    }
}

/// A loopback VIP works only for the processes in the cgroup, and kubelet is the one that must be among them.
fn check_coverage(configured: &Cgroup, in_use: Option<&CoveredCgroup>, findings: &mut Findings) {
    // An agent in a container knows its cgroup by a path that means something else here.
    let found = in_use.filter(|covered| covered.id != configured.id).map(|covered| (covered, Cgroup::find(covered.id)));
    let cgroup = match &found {
        None => configured,
        Some((_, Some(cgroup))) => cgroup,
        Some((covered, None)) => {
            return findings.add(
                CheckResult::Skip,
                "cgroup2",
                format!("the agent uses {covered}, which cannot be seen from here"),
            );
        }
    };
    let path = cgroup.path.display();
    let (outcome, detail) = match processes::named("kubelet").into_iter().find(|&pid| !cgroup.contains(pid)) {
        Some(pid) => (
            CheckResult::Warn,
            format!(
                "kubelet (pid {pid}) is outside {path}, so it cannot use a loopback VIP: give --cgroup the host's root"
            ),
        ),
        None if cgroup.is_host_root() => (CheckResult::Ok, path.to_string()),
        None => (
            CheckResult::Ok,
            format!("{path}, which is not the host's root, so only the processes inside it are covered"),
        ),
    };
    findings.add(outcome, "cgroup2", detail);
}

/// The names of the programs that are not ours. Reading a name needs SYS_ADMIN.
fn foreign(ids: &[u32]) -> Vec<String> {
    let loaded: Vec<ProgramInfo> =
        aya::programs::loaded_programs().map_while(Result::ok).filter(|info| ids.contains(&info.id())).collect();
    let name =
        |id: &u32| loaded.iter().find(|info| info.id() == *id).and_then(|info| info.name_as_str().map(String::from));
    let ours = |name: &String| socket::HOOKS.iter().any(|(ours, _)| ours == name) || packet::is_tc_program(name);
    ids.iter().map(|id| name(id).unwrap_or(format!("program {id}"))).filter(|name| !ours(name)).collect()
}

fn other_programs_on_cgroup(cgroup: &Cgroup, findings: &mut Findings) {
    let (mut names, mut exclusive) = (Vec::new(), false);
    for (_, hook) in socket::HOOKS {
        match bpf::attached(cgroup.fd(), hook) {
            Ok(attached) => {
                names.extend(foreign(&attached.ids));
                exclusive |= attached.exclusive;
            }
            Err(error) => return findings.add(CheckResult::Skip, "cgroup hooks", format!("cannot list them: {error}")),
        }
    }
    let list = names.join(", ");
    match (names.is_empty(), exclusive) {
        (true, _) => findings.add(CheckResult::Ok, "cgroup hooks", "no other program"),
        (false, false) => findings.add(CheckResult::Ok, "cgroup hooks", format!("shared with {list}")),
        (false, true) => findings.add(
            CheckResult::Warn,
            "cgroup hooks",
            format!("held exclusively by {list}: upgrade its owner, or accept the proxy"),
        ),
    }
}

/// Lists the other programs on an interface that the packet dataplane uses.
pub fn other_programs_on_interface(ifindex: u32, findings: &mut Findings) {
    let Ok(interface) = network::interface(ifindex) else { return };
    let mut names = Vec::new();
    for (ingress, hook) in [(true, AttachType::BPF_TCX_INGRESS), (false, AttachType::BPF_TCX_EGRESS)] {
        names.extend(bpf::attached(ifindex, hook).map(|attached| foreign(&attached.ids)).unwrap_or_default());
        names.extend(Filter { ifindex, ingress }.list().into_iter().flatten().filter(|f| !f.is_ours()).map(|f| f.name));
    }
    let detail = if names.is_empty() { "no other program".into() } else { format!("shared with {}", names.join(", ")) };
    findings.add(CheckResult::Ok, format!("tc on {}", interface.name), detail);
}
