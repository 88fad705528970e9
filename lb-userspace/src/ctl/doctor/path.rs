//! Who holds each VIP's port, and a real connect through each VIP.

use std::{
    collections::BTreeSet,
    fs,
    net::{Ipv4Addr, SocketAddr, TcpListener},
    sync::Arc,
};

use anyhow::Result;
use tokio::sync::mpsc;

use super::{Report, Verdict, kernel};
use crate::{
    config::Config,
    dataplane::{Dataplanes, Signal, Surroundings},
    pool::Entry,
    probe::tls,
    report::{self, Status, VipState},
    sys::{
        address::VipAddress,
        diag,
        network::{self, VipRoute},
    },
};

pub async fn check(config: &Config, installed: Option<&Status>, plan: &[Entry], report: &mut Report) {
    let vips = config.vips();
    if vips.iter().any(|vip| !vip.ip().is_loopback()) {
        let paths = plan.iter().filter_map(|entry| network::path(entry.address.ip(), None)).filter(|path| !path.local);
        paths
            .map(|path| path.ifindex)
            .collect::<BTreeSet<_>>()
            .into_iter()
            .for_each(|index| kernel::neighbours_on_interface(index, report));
    }
    let listeners = diag::listeners().unwrap_or_default();
    for &vip in &vips {
        let name = format!("port of {vip}");
        match listeners.iter().find(|socket| diag::covers(socket.local, vip)).map(|socket| holder(socket.inode)) {
            None => report.add(Verdict::Ok, name, "no process listens on it"),
            Some(who) if who.starts_with("apiserver-lb ") || who.starts_with("kube-apiserver ") => {
                report.add(Verdict::Ok, name, format!("held by {who}"))
            }
            Some(who) => {
                report.add(Verdict::Warn, name, format!("held by {who}, which gets every connection until it stops"))
            }
        }
    }
    let leftovers = || Ok::<_, std::io::Error>(VipRoute::all()?.len() + VipAddress::all()?.len());
    match installed {
        Some(status) => {
            for &vip in &vips {
                let (verdict, detail) = through_agent(status, vip).await;
                report.add(verdict, format!("connect to {vip}"), detail);
            }
        }
        None if plan.is_empty() => report.add(Verdict::Skip, "connect", "there is no backend to connect to"),
        None if leftovers().is_ok_and(|count| count > 0) => {
            report.add(
                Verdict::Warn,
                "connect",
                "another agent has been here: give its --state-dir and --pin-dir, or run `lbctl cleanup`",
            );
        }
        None => match trial(config, plan).await {
            Ok(tried) => {
                for (vip, tried) in vips.iter().zip(tried) {
                    let reason = tried.reason.iter().map(|reason| format!(": {reason}")).collect::<String>();
                    let (verdict, word) = match tried.state {
                        VipState::Serving if reason.is_empty() => (Verdict::Ok, "worked"),
                        VipState::Serving => (Verdict::Warn, "worked"),
                        _ => (Verdict::Fail, "failed"),
                    };
                    report.add(
                        verdict,
                        format!("connect to {vip}"),
                        format!("a trial of the {} dataplane {word}{reason}", tried.dataplane),
                    );
                }
            }
            Err(error) => report.add(Verdict::Fail, "connect", format!("{error:#}")),
        },
    }
}

async fn through_agent(status: &Status, address: SocketAddr) -> (Verdict, String) {
    let Some(vip) = status.vips.iter().find(|vip| vip.address == address) else {
        return (Verdict::Fail, "the agent does not serve it: add it with --vip".into());
    };
    let reason = vip.reason.iter().map(|reason| format!(": {reason}")).collect::<String>();
    let state = format!("{} on the {} dataplane{reason}", vip.state, vip.dataplane);
    match (tls::fetch(address).await, vip.state) {
        (Err(error), _) => (Verdict::Fail, format!("{error}; {state}")),
        (Ok(_), VipState::Unattended) => {
            (Verdict::Warn, format!("{state}: start the agent, or nothing will fail over"))
        }
        (Ok(_), _) if !status.ready => (Verdict::Fail, format!("the agent is not ready; {state}")),
        (Ok(_), VipState::Yielded) => (Verdict::Ok, state),
        (Ok(_), _) => (if reason.is_empty() { Verdict::Ok } else { Verdict::Warn }, state),
    }
}

/// Runs the real dataplanes for a moment, on spare ports and with nothing pinned, and then removes them.
async fn trial(config: &Config, plan: &[Entry]) -> Result<Vec<report::Vip>> {
    let vips = config.local_vips();
    let spares = vips.iter().map(|_| TcpListener::bind((Ipv4Addr::LOCALHOST, 0))).collect::<Result<Vec<_>, _>>()?;
    let mut config = config.clone();
    config.given_vips = vips
        .iter()
        .zip(spares)
        .map(|(vip, spare)| Ok(SocketAddr::new(vip.ip(), spare.local_addr()?.port())))
        .collect::<Result<_>>()?;
    // A trial would cut this node off from the floating VIP's real holder.
    config.floating_vip = None;
    // Whatever is in the real pin directory is not the trial's to remove.
    config.dirs.pins = "/proc/self/no-pins".into();
    let (sender, mut signals) = mpsc::unbounded_channel();
    let mut dataplanes = Dataplanes::new(&config, None, Arc::new(move |signal| drop(sender.send(signal))));
    let around = Surroundings::default();
    let run = async {
        dataplanes.apply(plan, &around)?;
        while dataplanes.is_testing() {
            if let Some(Signal::Tested(test)) = signals.recv().await {
                dataplanes.conclude(test, &around)?;
                dataplanes.apply(plan, &around)?;
            }
        }
        anyhow::Ok(dataplanes.vips())
    };
    let result = tokio::select! {
        result = run => result,
        _ = tokio::signal::ctrl_c() => Err(anyhow::anyhow!("interrupted")),
    };
    dataplanes.stop();
    VipAddress::remove_all(|_| false)?;
    result
}

/// The process that has a socket open, as far as `/proc` shows.
fn holder(inode: u32) -> String {
    let wanted = format!("socket:[{inode}]");
    let holds = |process: &fs::DirEntry| {
        let mut files = fs::read_dir(process.path().join("fd")).into_iter().flatten().flatten();
        files.any(|file| fs::read_link(file.path()).is_ok_and(|target| target.as_os_str() == wanted.as_str()))
    };
    match fs::read_dir("/proc").into_iter().flatten().flatten().find(holds) {
        Some(process) => {
            let name = fs::read_to_string(process.path().join("comm")).unwrap_or_default();
            format!("{} (pid {})", name.trim().escape_debug(), process.file_name().display())
        }
        None => "a process that cannot be seen from here".into(),
    }
}
