//! The unit, under a real systemd.

use anyhow::{Result, ensure};
use lb_lab::{Console, Lab, StandIn, SystemdMachine, eventually, manual, require};

use crate::common::*;

crate::scenarios![
    the_unit_starts_without_an_apiserver_rereads_its_file_and_has_a_watchdog,
    a_start_that_fails_says_so_and_backs_off_while_the_proxy_serves_port_443,
];

fn with_unit(lab: &Lab) -> Result<SystemdMachine<'_>> {
    let machine = SystemdMachine::boot(lab, "node", 21)?;
    machine.install_programs()?;
    let [unit] = manual::blocks("docs/install.md", "systemd unit")?;
    machine.sh(&unit).map(|_| machine)
}

fn property(machine: &SystemdMachine, name: &str) -> Result<String> {
    Ok(machine.sh(&format!("systemctl show apiserver-lb --value --property {name}"))?.trim().into())
}

fn the_unit_starts_without_an_apiserver_rereads_its_file_and_has_a_watchdog(lab: &Lab) -> Result<()> {
    let mut machine = with_unit(lab)?;
    same(machine.sh("systemd-analyze verify apiserver-lb.service 2>&1")?, "")?;
    machine.reboot()?;
    // kubelet has no configuration yet, but it is started, and only after the VIP has its dataplane.
    let started = |unit: &str| {
        let time = machine.sh(&format!("systemctl show {unit} --value --property ActiveEnterTimestampMonotonic"))?;
        anyhow::Ok(time.trim().parse::<u64>()?)
    };
    ensure!((1..started("kubelet")?).contains(&started("apiserver-lb")?), "kubelet was not started after the agent");
    same([property(&machine, "ActiveState")?, property(&machine, "NRestarts")?], ["active", "0"])?;
    has(&property(&machine, "StatusText")?, "127.0.0.1:6443 unproven (socket)")?;

    let server = StandIn::start(lab, &lab.host("cp4", 14)?)?;
    machine.sh("sed -i 's/192.0.2.13/192.0.2.14/' /etc/apiserver-lb.yaml; systemctl restart apiserver-lb")?;
    machine.wait_ready_on("socket")?;
    eventually("the journal to have priorities", || {
        let warnings = machine.sh("journalctl -qu apiserver-lb -p warning -o cat")?;
        has(&warnings, "backend 192.0.2.11:6443: dead")?;
        has(
            &machine.sh("journalctl -qu apiserver-lb -p info -o cat")?,
            &format!("\nbackend {}: ready", server.host.address()),
        )?;
        same(warnings.contains(": ready"), false)
    })?;

    machine.sh("systemctl kill --signal STOP apiserver-lb")?;
    machine.sh("curl -fsk https://127.0.0.1:6443/readyz")?;
    eventually("the watchdog", || same(property(&machine, "NRestarts")?, "1"))?;
    has(&machine.sh("journalctl -qu apiserver-lb")?, "Watchdog timeout")?;
    machine.wait_ready_on("socket")?;
    // An agent that works feeds it.
    let feeding = || property(&machine, "WatchdogTimestampMonotonic");
    for _ in 0..2 {
        let last = feeding()?;
        eventually("the watchdog to be fed", || require!(feeding()? != last, "it was not"))?;
    }
    same([property(&machine, "ActiveState")?, property(&machine, "NRestarts")?], ["active", "1"])?;

    // The unit's sandbox lets the agent make the interface that takes its route with it.
    machine.sh("printf 'floating-vip: 198.51.100.1:6443\nannounce: route\n' >> /etc/apiserver-lb.yaml
        apiserver-lb manifest systemd --config /etc/apiserver-lb.yaml > /etc/systemd/system/apiserver-lb.service
        systemctl daemon-reload; systemctl restart apiserver-lb")?;
    eventually("the route", || has(&machine.sh("ip route show table 198")?, "198.51.100.1 dev apiserver-lb"))?;

    let [remove] = manual::blocks("docs/install.md", "Uninstall")?;
    machine.sh(&remove)?;
    same(machine.sh("ls /sys/fs/bpf /var/lib /run | grep apiserver-lb || true")?, "")
}

fn a_start_that_fails_says_so_and_backs_off_while_the_proxy_serves_port_443(lab: &Lab) -> Result<()> {
    let _server = StandIn::start(lab, &lab.host("cp1", 11)?)?;
    let machine = with_unit(lab)?;
    let [remove] = manual::blocks("docs/install.md", "Uninstall")?;
    machine.sh(&remove)?;
    machine.sh(r"cd /etc/systemd/system; mkdir apiserver-lb.service.d
        printf '[Service]\nSystemCallFilter=~bpf\n' > apiserver-lb.service.d/no-bpf.conf; systemctl daemon-reload
        printf 'vip: 127.0.0.1:443\ndataplane: ebpf\n' >> /etc/apiserver-lb.yaml")?;
    let fails_to_start = || has(&error_of(machine.sh("systemctl start apiserver-lb"))?, "the control process exited");
    // It does so even while it knows no backend.
    machine.sh("sed -i 's/^backend/#&/' /etc/apiserver-lb.yaml")?;
    fails_to_start()?;
    machine.sh("systemctl stop apiserver-lb; rm -rf /run/apiserver-lb; sed -i 's/^#//' /etc/apiserver-lb.yaml")?;
    fails_to_start()?;
    let log = |priority: &str| machine.sh(&format!("journalctl -qu apiserver-lb -p {priority} -o cat"));
    eventually("the cause", || has(&log("err")?, "eBPF map creation failed with EPERM"))?;
    eventually("the pauses to grow", || has(&log("warning")?, "waiting for 8 s, because the last 5 runs failed"))?;

    machine.sh("sed -i /dataplane/d /etc/apiserver-lb.yaml; systemctl restart apiserver-lb")?;
    machine.wait_ready_on("proxy")?;
    machine.sh("curl -fsk https://127.0.0.1/readyz")?;

    machine.sh("echo 'bakend: x' >> /etc/apiserver-lb.yaml")?;
    error_of(machine.sh("systemctl restart apiserver-lb"))?;
    eventually("the cause", || has(&log("err")?, "unknown key 'bakend'"))?;
    same(property(&machine, "ActiveState")?, "failed")
}
