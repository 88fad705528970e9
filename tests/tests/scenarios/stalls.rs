//! A backend, a disk or a reader of the log that stands still for a while.

use std::{fs, os::unix::fs::OpenOptionsExt, thread::sleep, time::Duration};

use anyhow::{Result, ensure};
use lb_lab::{Cluster, Dataplane, Lab, Restriction, User, eventually};
use nix::{
    fcntl::{FcntlArg, fcntl},
    sys::stat::Mode,
    unistd::mkfifo,
};

use crate::common::*;

crate::scenarios![
    a_short_silence_moves_the_clients_that_wait_and_no_others,
    failover_goes_on_while_the_disk_and_the_log_stand_still,
];

/// The silence lasts three times `--dead-after`, which is raised so that a busy machine cannot stretch it to five.
fn a_short_silence_moves_the_clients_that_wait_and_no_others(lab: &Lab) -> Result<()> {
    let cluster = Cluster::start(lab, 2, &[])?;
    let seeds = cluster.addresses();
    let agents = nodes_of(lab, &seeds, &Dataplane::ALL, |agent| Ok(agent.flag("--dead-after=3s")))?;
    let open = || each(&agents, |agent| agent.steered(seeds[0], || agent.connect()));
    let (mut idle, mut watching, mut waiting) = (open()?, open()?, open()?);
    check_all(idle.iter_mut().chain(&mut waiting))?;
    for watch in &mut watching {
        watch.begin("GET", "/api/v1/namespaces?watch=true&resourceVersion=0", 0)?;
        watch.read_until("kube-system")?;
    }

    let stall = lab.silence(&cluster.servers[0].host)?;
    waiting.iter_mut().try_for_each(|client| client.begin("GET", "/version", 0))?;
    sleep(Duration::from_secs(9));
    drop(stall);
    waiting.iter_mut().try_for_each(was_reset)?;
    each(&agents, |agent| agent.wait_state(seeds[0], "ready"))?;
    check_all(&mut idle)?;
    cluster.kubectl("create namespace afterwards")?;
    watching.iter_mut().try_for_each(|watch| watch.read_until("afterwards"))?;

    let _death = lab.silence(&cluster.servers[0].host)?;
    idle.iter_mut().chain(&mut watching).try_for_each(was_reset)
}

/// Named pipes stand in for files on a disk that has stalled: opening one waits until its other end is opened.
fn failover_goes_on_while_the_disk_and_the_log_stand_still(lab: &Lab) -> Result<()> {
    let servers = stand_ins(lab, 2)?;
    let (seeds, log) = (addresses(&servers), lab.dir.join("log"));
    mkfifo(&log, Mode::S_IRWXU)?;
    let unread = fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&log)?;
    fcntl(&unread, FcntlArg::F_SETPIPE_SZ(4096))?;
    let kubeconfig = lab.kubeconfig(User::Agent, seeds[0])?;
    let agent = lab.agent_on(Dataplane::Socket, &seeds)?.flag(&format!("--kubeconfig={}", kubeconfig.display()));
    let agent = agent.flag("--log-level=trace").flag("--discovery=off").flag("--calico-configmap=never");
    let agent = agent.restricted(Restriction::After(format!("exec 2> {}", log.display()))).started()?;
    let mut held = agent.steered(seeds[0], || agent.connect())?;

    let stalled = lab.dir.join("stalled");
    mkfifo(&stalled, Mode::S_IRWXU)?;
    fs::rename(stalled, &kubeconfig)?;
    eventually("two of its threads to wait for the pipes", || {
        let waits = lab.switch.sh(&format!("grep -h '' /proc/{}/task/*/wchan", agent.process()?.id()))?;
        ensure!(waits.contains("pipe_write") && ["wait_for_partner", "fifo_open"].iter().any(|at| waits.contains(at)));
        Ok(())
    })?;
    let _death = lab.silence(&servers[0].host)?;
    was_reset(&mut held)?;
    same(agent.connect()?.backend, 12)
}
