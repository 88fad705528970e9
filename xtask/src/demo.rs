//! `cargo xtask demo`.

use std::time::Instant;

use anyhow::{Result, ensure};
use lb_lab::{Cluster, LOOPBACK_VIP, Lab, Load, PACKET_VIP, SERVICE, User, output};
use nix::sys::signal::Signal;

fn step(text: &str) {
    println!("\n==> {text}");
}

pub fn run(lab: &Lab, keep: bool) -> Result<()> {
    step("Starting etcd and three kube-apiservers, each in a network namespace");
    let mut cluster = Cluster::start(lab, 3, &[])?;
    cluster.grant_discovery()?;
    let (node, backends) = (lab.node("node")?, cluster.addresses());
    let pod = lab.pod(&node, &[])?;
    step("Starting kube-proxy on a node");
    let _kube_proxy = cluster.kube_proxy(&node, SERVICE, "nftables", &[])?;

    step(&format!("Starting apiserver-lb there, with {} as its only seed", backends[0]));
    let agent = lab.agent(&node, &[LOOPBACK_VIP, PACKET_VIP], &backends[..1])?.flag("--calico-configmap=never");
    let agent = agent.user(User::Agent)?.started()?;
    agent.wait_all_ready(&backends)?;
    agent.wait_pods("protected")?;
    print!("{}", agent.lbctl("status")?);

    for (who, host, vip) in [("the node", &node, LOOPBACK_VIP), ("a pod", &pod, PACKET_VIP), ("a pod", &pod, SERVICE)] {
        step(&format!("kubectl on {who}, through {vip}"));
        print!("{}", output(lab.kubectl(host, vip)?.args(["get", "endpointslices"]))?);
    }

    step(&format!("Freezing the apiserver at {}, while the pod is connected to it through the Service", backends[0]));
    let mut connection = lab.connect_until(&pod, SERVICE, &cluster.servers[0].host)?;
    cluster.servers[0].signal(Signal::SIGSTOP)?;
    let frozen_at = Instant::now();
    ensure!(connection.check().is_err(), "the frozen apiserver answered");
    let backend = lab.connect(&pod, SERVICE)?.backend;
    println!(
        "After {:.1} s the pod was reset, and is connected to 192.0.2.{backend}",
        frozen_at.elapsed().as_secs_f32()
    );
    cluster.servers[0].signal(Signal::SIGCONT)?;
    agent.wait_all_ready(&backends)?;

    step(&format!("Killing the apiserver at {} under 20 requests a second on each VIP", backends[0]));
    let loads = [Load::requests(lab, &node, LOOPBACK_VIP, 20)?, Load::requests(lab, &pod, PACKET_VIP, 20)?];
    loads[0].wait_for(30)?;
    cluster.servers[0].stop(Signal::SIGKILL)?;
    loads[0].wait_for(60)?;
    for (vip, load) in [LOOPBACK_VIP, PACKET_VIP].iter().zip(loads) {
        let tally = load.finish();
        println!("{vip}: {} of {} requests were answered", tally.answered.values().sum::<u64>(), tally.attempts());
    }

    let _held = [agent.connect()?, agent.connect()?, lab.connect(&pod, PACKET_VIP)?, lab.connect(&pod, SERVICE)?];
    for view in ["backends", "flows", "maps"] {
        step(&format!("lbctl {view}"));
        print!("{}", agent.lbctl(view)?);
    }
    if keep {
        step("Starting that apiserver again");
        cluster.restart(0)?;
        step("A shell on the node. Try `kubectl get namespaces` and `lbctl status`; `exit` takes the lab down");
        for server in &cluster.servers {
            server.process.iter().for_each(|process| println!("{} is process {}", server.host.address(), process.id()));
        }
        let mut shell = node.command("bash");
        shell.args(["--norc", "-i"]).env("PS1", "node# ").env("KUBECONFIG", lab.kubeconfig(User::Admin, LOOPBACK_VIP)?);
        shell.env("APISERVER_LB_PIN_DIR", &agent.pin_dir).env("APISERVER_LB_STATE_DIR", &agent.state_dir);
        shell.env("APISERVER_LB_CGROUP", &lab.cgroup).env("KUBECACHEDIR", lab.dir.join("kubectl"));
        shell.env("PATH", format!("{}:{}", agent.bin_dir.display(), std::env::var("PATH")?)).status()?;
    }
    step("Taking the lab down");
    Ok(())
}
