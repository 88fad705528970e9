//! The two promises: what worked in the last release keeps working, and what it stored still opens.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use lb_lab::{
    Agent, Cluster, Dataplane, FLOATING_VIP, FLOATING_VIP6, Floaters, LOOPBACK_VIP, Lab, Load, PACKET_VIP, User, built,
    eventually, output,
};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::common::*;

crate::scenarios![
    an_upgrade_keeps_connections_state_and_interface,
    its_drains_for_the_cluster_are_migrated,
    its_agents_and_ours_agree_on_one_holder
];

/// `cargo xtask test` builds it from the history.
const LAST_RELEASE: &str = "previous";

fn add_keys(value: &Value, path: &str, names: &mut BTreeSet<String>) {
    match value {
        Value::Object(fields) => {
            fields.iter().for_each(|(key, value)| add_keys(value, &format!("{path}.{key}"), names))
        }
        Value::Array(items) => items.iter().for_each(|item| add_keys(item, &format!("{path}[]"), names)),
        _ => {}
    }
    let kind = match value {
        Value::Bool(_) => " is a boolean",
        Value::Number(_) => " is a number",
        _ => "",
    };
    names.extend([path.to_owned(), format!("{path}{kind}")]);
}

/// Adds the subcommands, flags, variables and choices that a command's help shows.
fn add_command_line(agent: &Agent, words: &[&str], names: &mut BTreeSet<String>) -> Result<()> {
    let help = output(agent.host.command(agent.bin_dir.join(words[0])).args(&words[1..]).arg("-h"))?;
    let command = words.join(" ");
    let tokens = help.split(|c: char| !c.is_ascii_alphanumeric() && c != '-' && c != '_');
    let is_name = |token: &&str| token.starts_with("--") || token.starts_with("APISERVER_LB_");
    names.extend(tokens.filter(is_name).map(|token| format!("{command} {token}")));
    for choices in help.split("[possible values: ").skip(1).filter_map(|rest| rest.split(']').next()) {
        names.extend(choices.split(", ").map(|choice| format!("{command} takes {choice}")));
    }
    let listed = help.split("Commands:\n").nth(1).unwrap_or_default().lines().take_while(|line| !line.is_empty());
    for subcommand in listed.filter_map(|line| line.split_whitespace().next()).filter(|name| *name != "help") {
        names.insert(format!("{command} {subcommand}"));
        add_command_line(agent, &[words, &[subcommand]].concat(), names)?;
    }
    Ok(())
}

/// Every name that a user's scripts and dashboards could depend on.
fn interface(agent: &Agent) -> Result<BTreeSet<String>> {
    let mut names = BTreeSet::new();
    for program in ["apiserver-lb", "lbctl"] {
        add_command_line(agent, &[program], &mut names)?;
    }
    for view in ["status", "backends", "flows", "maps"] {
        add_keys(&agent.json(view)?, view, &mut names);
    }
    add_keys(&serde_json::from_slice(&agent.doctor("json")?.stdout)?, "doctor", &mut names);
    let watch = agent.lab.spawn("watch", agent.lbctl_command("watch")?.args(["-o", "json"]))?;
    watch.wait_for_log("floating")?;
    add_keys(&serde_json::from_str(watch.log().lines().next().context("no change")?)?, "watch", &mut names);
    for line in
        agent.http("/metrics")?.1.lines().filter(|line| !line.starts_with("# HELP") && !line.contains("build_info{"))
    {
        let is_type = line.starts_with('#');
        names.insert(if is_type { line } else { line.rsplit_once(' ').context("no value")?.0 }.to_owned());
    }
    for route in ["/healthz", "/readyz"] {
        names.insert(format!("{route} gives {:?}", agent.http(route)?));
    }
    Ok(names)
}

fn an_upgrade_keeps_connections_state_and_interface(lab: &Lab) -> Result<()> {
    let cluster = Cluster::start(lab, 3, &[BY_HAND])?;
    let (all, node, client) = (cluster.addresses(), lab.node("node")?, lab.node("client")?);
    cluster.list(&all)?;
    let (pod, vips) = (lab.pod(&node, &[])?, [LOOPBACK_VIP, PACKET_VIP]);
    let mut agent = lab
        .agent(&node, &vips, &all[..1])?
        .flag(&format!("--floating-vip={FLOATING_VIP}"))
        .flag("--forward=masquerade");
    agent = agent.flag("--dataplane=ebpf").user(User::Admin)?;
    agent.bin_dir = built(LAST_RELEASE)?;
    agent.start()?;
    agent.wait_all_ready(&all)?;
    let paths = [(&node, LOOPBACK_VIP), (&node, PACKET_VIP), (&pod, PACKET_VIP)];
    let mut held = Vec::new();
    for (host, vip) in paths {
        held.extend(lab.connect_many(host, vip, 6)?);
    }
    agent.lbctl(&format!("drain {}", all[2]))?;
    let loads = paths.map(|(host, vip)| Load::requests(lab, host, vip, 10));

    let mut is_working = |agent: &Agent| {
        eventually("the floating VIP", || same(agent.metric("floating_vip_held")?, 1.0))?;
        lab.connect(&client, FLOATING_VIP)?.check()?;
        agent.wait_all_ready(&all[..2])?;
        agent.wait_state(all[2], "draining")?;
        ensure!(!used(agent)?.contains(&13), "the drained backend is used");
        // After a retransmission that no agent was there to look into, the kernel passes over a backend for a moment.
        eventually("both others to be used", || same(used(agent)?, [11, 12]))?;
        check_all(&mut held)
    };
    is_working(&agent)?;
    let released = interface(&agent)?;
    ensure!(released.len() > 250, "only {} names were found", released.len());
    let upgrade = |agent: &mut Agent| {
        agent.stop(Signal::SIGTERM)?;
        agent.bin_dir = built("")?;
        agent.start()
    };
    // Without credentials, only the cache that the last release wrote can name the other two.
    let flags = agent.flags.clone();
    agent.flags.retain(|flag| !flag.starts_with("--kubeconfig"));
    upgrade(&mut agent)?;
    is_working(&agent)?;
    same(&agent.backends()?[&all[1]]["sources"], &json!(["cache"]))?;

    agent.flags = flags;
    upgrade(&mut agent)?;
    is_working(&agent)?;
    same(Vec::from_iter(released.difference(&interface(&agent)?)), [""; 0])?;
    same((cgroup_programs(lab)?.len(), tc_programs(&node, "eth0")?), (5, [1, 1]))?;
    loads.into_iter().try_for_each(|load| load?.finish().ensure_flawless())
}

fn its_drains_for_the_cluster_are_migrated(lab: &Lab) -> Result<()> {
    let cluster = Cluster::start(lab, 2, &[])?;
    let all = cluster.addresses();
    let stored = |service: &str| {
        let service: Value = serde_json::from_str(&cluster.kubectl(&format!("get service {service} -o json"))?)?;
        let record = service["metadata"]["annotations"]["apiserver-lb/drain-192.0.2.11-6443"].as_str();
        anyhow::Ok(serde_json::from_str::<Value>(record.context("there is no drain")?)?)
    };
    // An agent that may write migrates them by itself. Otherwise an administrator does.
    for user in [User::Admin, User::Kubelet] {
        let mut agent = lab.agent_on(Dataplane::Socket, &all)?.user(user)?;
        agent.bin_dir = built(LAST_RELEASE)?;
        agent.start()?;
        let mut lbctl = lab.switch.command(agent.bin_dir.join("lbctl"));
        lbctl.env("KUBECONFIG", lab.kubeconfig(User::Admin, all[0])?);
        output(lbctl.args(["drain", "192.0.2.11", "--for=2h", "--cluster", "--force"]))?;
        let order = stored("kubernetes")?;
        eventually("it to be cached", || has(&std::fs::read_to_string(agent.state_dir.join("cache.json"))?, "until"))?;

        agent.stop(Signal::SIGTERM)?;
        agent.bin_dir = built("")?;
        agent.start()?;
        eventually("it to watch", || same(&agent.json("status")?["agent"]["watches_drains"], &json!(true)))?;
        same(used(&agent)?, [12])?;
        if user == User::Kubelet {
            has(&cluster.status()?.to_string(), "lbctl migrate-drains")?;
            agent.lbctl(&format!("migrate-drains --kubeconfig={}", lab.kubeconfig(User::Admin, all[0])?.display()))?;
        }
        eventually("the whole record to be copied", || same(&stored("apiserver-lb -n kube-system")?, &order))?;
        let newcomer = lab.agent_on(Dataplane::Proxy, &all)?.user(User::Kubelet)?.started()?;
        [&agent, &newcomer].iter().try_for_each(|agent| agent.wait_state(all[0], "draining"))?;

        cluster.lbctl("undrain 192.0.2.11")?;
        [&agent, &newcomer].iter().try_for_each(|agent| agent.wait_state(all[0], "ready"))?;
        error_of(stored("kubernetes"))?;
    }
    Ok(())
}

fn its_agents_and_ours_agree_on_one_holder(lab: &Lab) -> Result<()> {
    lab.prioritize()?;
    let (servers, client) = (stand_ins(lab, 2)?, lab.node("client")?);
    let hosts = crate::floating::hosts(&servers);
    for vip in [FLOATING_VIP, FLOATING_VIP6] {
        let mut floaters = Floaters::launch(lab, &hosts, vip, |mut agent| {
            if agent.host.number == 11 {
                agent.bin_dir = built(LAST_RELEASE)?;
            }
            Ok(agent)
        })?;
        // Each release takes over from the other, both after a clean stop and after a kill.
        for signal in [Signal::SIGTERM, Signal::SIGTERM, Signal::SIGKILL, Signal::SIGKILL] {
            let holder = floaters.settle()?;
            floaters.agents[holder].stop(signal)?;
            same(floaters.holder()?, 1 - holder)?;
            floaters.agents[holder].start()?;
            std::thread::sleep(std::time::Duration::from_secs(3));
            same(floaters.holders()?, [1 - holder])?;
            crate::floating::answers(lab, &client, vip)?.check()?;
        }
        floaters.remove()?;
    }
    Ok(())
}
