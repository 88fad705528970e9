//! `lbctl` reaches the cluster that kubectl would, and no other. kubectl itself says what is right.

use std::{
    fs,
    io::{self, BufRead, BufReader, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    thread,
};

use anyhow::{Context, Result};
use lb_lab::{Cluster, ENDPOINT_NAME, KubectlProxy, Lab, User, built, eventually, output};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::{common::*, intercept::*};

crate::scenarios![it_chooses_as_kubectl_does, it_goes_through_the_hook_as_kubectl_does];

/// An HTTP proxy that takes every CONNECT to `server`, whatever name it asks for.
fn connect_proxy(lab: &Lab, server: SocketAddr) -> Result<SocketAddr> {
    let listener = lab.switch.enter(|| Ok(TcpListener::bind("127.0.0.1:0")?))?;
    let address = listener.local_addr()?;
    let tunnel = move |client: TcpStream| {
        BufReader::new(&client).lines().map_while(Result::ok).find(String::is_empty);
        let server = TcpStream::connect(server)?;
        (&client).write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
        thread::scope(|scope| {
            scope.spawn(|| io::copy(&mut &client, &mut &server));
            io::copy(&mut &server, &mut &client)
        })
    };
    lab.switch.spawn(move || {
        listener.incoming().flatten().for_each(|client| drop(thread::spawn(move || tunnel(client))));
    })?;
    Ok(address)
}

fn it_chooses_as_kubectl_does(lab: &Lab) -> Result<()> {
    let cluster = Cluster::start(lab, 1, &[])?;
    let (server, dir) = (cluster.address(0), &lab.dir);
    let (url, kubectl_proxy) = (format!("https://{server}"), KubectlProxy::start(lab, &lab.switch, server)?);
    let credential = json!({"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": {"token": "admin-token"}});
    let plugin = json!({"apiVersion": "client.authentication.k8s.io/v1", "interactiveMode": "Never", "command": "echo", "args": [credential.to_string()]});
    let context = |name, cluster, user| json!({"name": name, "context": {"cluster": cluster, "user": user}});
    let contexts = json!({"current-context": "plain", "contexts": [
        context("plain", "lab", "admin"), context("exec", "lab", "plugin"), context("proxied", "far", "admin"),
        context("local", "kubectl-proxy", ""), context("dangling", "none", "admin"), {"name": "half-made"},
    ]});
    let proxy = format!("http://{}", connect_proxy(lab, server)?);
    let rest = json!({"current-context": "dangling",
        "users": [{"name": "admin", "user": {"token": "admin-token"}}, {"name": "plugin", "user": {"exec": plugin}},
            {"name": "unused", "user": {"client-certificate": "missing.crt"}}],
        "clusters": [{"name": "lab", "cluster": {"server": url, "certificate-authority": "../ca.crt"}},
            {"name": "far", "cluster": {"server": format!("https://{ENDPOINT_NAME}:6443"), "certificate-authority": "../ca.crt", "proxy-url": proxy}},
            {"name": "kubectl-proxy", "cluster": {"server": format!("http://{}", kubectl_proxy.address)}},
            {"name": "unused", "cluster": {"certificate-authority": "missing.crt"}}]});
    fs::create_dir(dir.join(".kube"))?;
    fs::write(dir.join("contexts"), contexts.to_string())?;
    fs::write(dir.join(".kube/rest"), rest.to_string())?;
    fs::copy(lab.kubeconfig(User::Admin, server)?, dir.join(".kube/config"))?;

    let both = "missing:contexts:.kube/rest";
    for (list, flags, is_reached) in [
        ("", "", true),
        ("missing", "", false),
        ("", "--kubeconfig=missing", false),
        ("", "--context=missing", false),
        ("contexts", "", false),
        (both, "", true),
        (".kube/rest:contexts", "", false),
        (both, "--context=exec", true),
        (both, "--context=proxied", true),
        (both, "--context=local", true),
        (both, "--context=half-made", false),
        ("missing", "--kubeconfig=.kube/config", true),
    ] {
        let run = |program: &std::path::Path, arguments: &str| {
            let mut command = lab.switch.command(program);
            command.current_dir(dir).env("HOME", dir).env("KUBECONFIG", list);
            output(command.args(arguments.split(' ')).args(flags.split_whitespace()))
        };
        let by_kubectl = run("kubectl".as_ref(), "get --raw=/version");
        let by_lbctl = run(&built("lbctl")?, &format!("drain {server} --cluster --force"));
        let is_drained = cluster.kubectl("get services --all-namespaces -o yaml")?.contains("apiserver-lb/drain-");
        same([by_kubectl.is_ok(), by_lbctl.is_ok(), is_drained], [is_reached; 3])
            .with_context(|| format!("KUBECONFIG={list} {flags}: {by_kubectl:?}, {by_lbctl:?}"))?;
        cluster.lbctl(&format!("undrain {server}"))?;
    }
    Ok(())
}

fn it_goes_through_the_hook_as_kubectl_does(lab: &Lab) -> Result<()> {
    let (mut cluster, node) = (Cluster::prepare(lab, 2, &[])?, lab.node("node")?);
    let (first, second) = (cluster.address(0), cluster.address(1));
    // Each certificate names the endpoint, as kubeadm's do.
    let names = [first.ip().to_string(), second.ip().to_string(), "kubernetes.default.svc".into()];
    cluster.use_certificate_for(1, &names)?;
    (0..2).try_for_each(|index| cluster.restart(index))?;
    let agent = intercepting(lab, &node, &first.to_string(), &[first, second])?.started()?;
    wait_endpoint(&agent, "intercepted")?;
    cluster.lbctl(&format!("drain {first} --force"))?;
    cluster.servers[0].stop(Signal::SIGKILL)?;
    eventually("kubectl to work", || kubectl_works(lab, &node, first))?;

    let mut lbctl = node.command(built("lbctl")?);
    lbctl.env("KUBECONFIG", lab.kubeconfig(User::Admin, first)?).args(["undrain", "192.0.2.11", "--cluster"]);
    has(&output(&mut lbctl)?, "No apiserver is drained")
}
