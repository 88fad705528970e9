//! What the kernel allows, found by trying it, and who else is on our hooks.

use aya::programs::ProgramInfo;

use super::{Report, Verdict};
use crate::{
    config::{Config, DataplaneChoice, IngressHook},
    dataplane::{
        ebpf::{
            cgroup::{self, Cgroup},
            links::Links,
            load::{self, Arrivals},
        },
        failure::{During, Failure, Machine, Step},
    },
    report::Dataplane,
    sys::{
        bpf::{self, Hook},
        diag,
        filter::Filter,
        network,
    },
};

pub fn check(config: &Config, report: &mut Report) {
    if config.dataplane == DataplaneChoice::Proxy {
        return report.add(Verdict::Skip, "eBPF", "--dataplane proxy needs none of it");
    }
    let vips = config.vips();
    let severity =
        |needed: bool| if needed && config.dataplane == DataplaneChoice::Ebpf { Verdict::Fail } else { Verdict::Warn };
    let (loopback, other) =
        (vips.iter().any(|vip| vip.ip().is_loopback()), vips.iter().any(|vip| !vip.ip().is_loopback()));

    match Machine::read().missing_capabilities.as_slice() {
        [] => report.add(Verdict::Ok, "capabilities", "BPF, NET_ADMIN, PERFMON and NET_RAW"),
        missing => report.add(
            Verdict::Warn,
            "capabilities",
            format!("eBPF and its resets need {}: run as root, or grant them", missing.join(", ")),
        ),
    }
    match load::check_bpffs(&config.dirs.pins) {
        Ok(()) => report.add(Verdict::Ok, "bpffs", config.dirs.pins.display()),
        Err(error) => report.add(
            Verdict::Warn,
            "bpffs",
            format!("{error:#}, so forwarding ends with the agent: mount -t bpf bpf /sys/fs/bpf"),
        ),
    }
    let cgroup = Cgroup::open(config.cgroup.as_deref());
    match &cgroup {
        Ok(cgroup) => {
            report.add(Verdict::Ok, "cgroup2", cgroup.path.display());
            neighbours_on_cgroup(cgroup, report);
        }
        Err(failure) => report.add(severity(loopback), "cgroup2", failure),
    }
    let mut feature = |name, needed, result: Result<&str, Failure>| match result {
        Ok(detail) => report.add(Verdict::Ok, name, detail),
        Err(failure) => report.add(severity(needed), name, failure),
    };
    // With no VIP in their plan the programs change nothing, and they are gone when their links are dropped.
    let socket = load::load(Dataplane::Socket, None, Arrivals::default()).and_then(|loaded| match &cgroup {
        Ok(cgroup) => cgroup
            .attach(&loaded.programs, &mut Links::new(None))
            .during(Step::Attach)
            .map(|_| "maps, programs and cgroup links work"),
        Err(_) => Ok("maps and programs load"),
    });
    feature("eBPF socket", loopback, socket);
    let packet = load::load(Dataplane::Packet, None, Arrivals { xdp: false, floating: config.floating_vip.is_some() });
    let loads = packet.is_ok();
    feature("eBPF packet", other, packet.map(|_| "maps and tc programs load"));
    if loads {
        let wanted = other && config.ingress_hook != IngressHook::Tc;
        feature(
            "eBPF XDP",
            wanted,
            load::load(Dataplane::Packet, None, Arrivals { xdp: true, floating: false }).map(|_| "the program loads"),
        );
    }
    match diag::listeners() {
        Ok(_) => report.add(Verdict::Ok, "sock_diag", "sockets can be listed"),
        Err(error) => {
            report.add(Verdict::Warn, "sock_diag", format!("{error}; resets on a loopback VIP need it: load tcp_diag"))
        }
    }
}

/// The names of the programs that are not ours. Reading a name needs SYS_ADMIN.
fn foreign(ids: &[u32]) -> Vec<String> {
    let loaded: Vec<ProgramInfo> =
        aya::programs::loaded_programs().map_while(Result::ok).filter(|info| ids.contains(&info.id())).collect();
    let name =
        |id: &u32| loaded.iter().find(|info| info.id() == *id).and_then(|info| info.name_as_str().map(String::from));
    let ours = |name: &String| {
        cgroup::HOOKS.iter().any(|(ours, _)| ours == name)
            || ["lb_ingress", "lb_floating", "lb_egress"].contains(&name.as_str())
    };
    ids.iter().map(|id| name(id).unwrap_or(format!("program {id}"))).filter(|name| !ours(name)).collect()
}

fn neighbours_on_cgroup(cgroup: &Cgroup, report: &mut Report) {
    let (mut names, mut exclusive) = (Vec::new(), false);
    for (_, hook) in cgroup::HOOKS {
        match bpf::attached(cgroup.handle(), hook) {
            Ok(attached) => {
                names.extend(foreign(&attached.ids));
                exclusive |= attached.exclusive;
            }
            Err(error) => return report.add(Verdict::Skip, "cgroup hooks", format!("cannot list them: {error}")),
        }
    }
    let list = names.join(", ");
    match (names.is_empty(), exclusive) {
        (true, _) => report.add(Verdict::Ok, "cgroup hooks", "no other program"),
        (false, false) => report.add(Verdict::Ok, "cgroup hooks", format!("shared with {list}")),
        (false, true) => report.add(
            Verdict::Warn,
            "cgroup hooks",
            format!("held exclusively by {list}: upgrade its owner, or accept the proxy"),
        ),
    }
}

/// Lists the other programs on an interface that the packet dataplane uses.
pub fn neighbours_on_interface(ifindex: u32, report: &mut Report) {
    let Ok(interface) = network::interface(ifindex) else { return };
    let mut names = Vec::new();
    for (ingress, hook) in [(true, Hook::TcxIngress), (false, Hook::TcxEgress)] {
        names.extend(bpf::attached(ifindex, hook).map(|attached| foreign(&attached.ids)).unwrap_or_default());
        names.extend(Filter { ifindex, ingress }.list().into_iter().flatten().filter(|f| !f.is_ours()).map(|f| f.name));
    }
    let detail = if names.is_empty() { "no other program".into() } else { format!("shared with {}", names.join(", ")) };
    report.add(Verdict::Ok, format!("tc on {}", interface.name), detail);
}
