//! Calico's services-endpoint ConfigMap, in a real apiserver. A DaemonSet object and a CRD stand in for Calico itself.

use anyhow::{Result, ensure};
use lb_lab::{
    Agent, Cluster, Dataplane, Host, LOOPBACK_VIP, Lab, PACKET_VIP, Restriction, SERVICE, User, eventually, output,
};
use serde_json::{Value, json};

use crate::common::*;

crate::scenarios![
    an_empty_map_strands_calico_until_an_agent_fills_it,
    twenty_agents_make_one_write,
    each_mode_creates_and_replaces_only_what_it_may,
    under_the_operator_only_always_writes_and_never_loopback,
    lbctl_publishes_for_an_agent_without_rights_and_restores,
];

const NAME: &str = "kubernetes-services-endpoint";
const HOST: &str = "KUBERNETES_SERVICE_HOST";
const PORT: &str = "KUBERNETES_SERVICE_PORT";

pub fn with_rights<'a>(cluster: Cluster<'a>) -> Result<Cluster<'a>> {
    let maps: &[&str] = &["get", "list", "watch", "create", "update"];
    cluster.grant(&[
        ("endpointslices.discovery.k8s.io", &["list", "watch"]),
        ("configmaps", maps),
        ("events", &["create"]),
        ("daemonsets.apps", &["get"]),
        ("installations.operator.tigera.io", &["get"]),
    ])?;
    Ok(cluster)
}

pub fn install_calico(cluster: &Cluster) -> Result<()> {
    let labels = json!({"k8s-app": "calico-node"});
    let container = json!({"name": "calico-node", "image": "calico", "envFrom": [{"configMapRef": {"name": NAME, "optional": true}}]});
    let pod = json!({"nodeSelector": {"stand-in": "true"}, "containers": [container]});
    cluster.apply(&json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "calico-node", "namespace": "kube-system"},
        "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}}}))
}

pub fn set_map(cluster: &Cluster, data: &Value) -> Result<()> {
    cluster.kubectl(&format!("-n kube-system delete configmap {NAME} --ignore-not-found"))?;
    cluster.apply(&json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": NAME, "namespace": "kube-system"}, "data": data}))
}

fn map_in(cluster: &Cluster, namespace: &str) -> Result<Value> {
    Ok(serde_json::from_str::<Value>(&cluster.kubectl(&format!("-n {namespace} get configmap {NAME} -o json"))?)?["data"].take())
}

pub fn map(cluster: &Cluster) -> Result<Value> {
    map_in(cluster, "kube-system")
}

fn loopback() -> Value {
    json!({HOST: "127.0.0.1", PORT: "6443"})
}

/// Does as Calico's installer does: takes the address from the map, or else the Service's, and calls the API there.
pub fn installer(cluster: &Cluster, node: &Host) -> Result<()> {
    let map = map(cluster)?;
    let server = format!(
        "--server=https://{}:{}",
        map[HOST].as_str().map_or(SERVICE.ip().to_string(), Into::into),
        map[PORT].as_str().unwrap_or("443")
    );
    has(
        &output(cluster.lab.kubectl(node, LOOPBACK_VIP)?.args([
            &server,
            "--request-timeout=20s",
            "get",
            "--raw=/version",
        ]))?,
        "gitVersion",
    )
}

fn says(agent: &Agent, text: &str) -> Result<()> {
    eventually("the agent to say so", || has(&agent.json("status")?["agent"]["calico"].to_string(), text))
}

fn writes(cluster: &Cluster) -> usize {
    let is_write = |event: &&Value| {
        event["objectRef"]["resource"] == "configmaps" && (event["verb"] == "update" || event["verb"] == "create")
    };
    cluster.audit(0).iter().filter(is_write).filter(|event| event["responseStatus"]["code"] != 409).count()
}

fn an_empty_map_strands_calico_until_an_agent_fills_it(lab: &Lab) -> Result<()> {
    let cluster = with_rights(Cluster::start(lab, 1, &[])?)?;
    install_calico(&cluster)?;
    set_map(&cluster, &json!({"OTHER": "kept"}))?;
    let node = lab.node("node")?;
    has(&error_of(installer(&cluster, &node))?, &SERVICE.ip().to_string())?;

    let agent = lab
        .agent(&node, &[], &cluster.addresses())?
        .user(User::Agent)?
        .restricted(Restriction::DenyBpf(libc::EACCES))
        .started()?;
    eventually("the map to be filled", || {
        same(map(&cluster)?, json!({HOST: "127.0.0.1", PORT: "6443", "OTHER": "kept"}))
    })?;
    installer(&cluster, &node)?;
    let advice = "rollout restart daemonset/calico-node";
    agent.process()?.wait_for_log(advice)?;
    has(&cluster.kubectl("-n kube-system get events")?, advice)?;

    cluster.kubectl(&format!(r#"-n kube-system patch configmap {NAME} --type=merge -p {{"data":null}}"#))?;
    eventually("the map to be filled again", || same(map(&cluster)?, loopback()))
}

fn twenty_agents_make_one_write(lab: &Lab) -> Result<()> {
    let cluster = with_rights(Cluster::start(lab, 1, &[])?)?;
    set_map(&cluster, &json!({}))?;
    let prepare = |_| lab.agent_on(Dataplane::Proxy, &cluster.addresses())?.user(User::Agent);
    let mut agents = (0..20).map(prepare).collect::<Result<Vec<_>>>()?;
    agents.iter_mut().try_for_each(Agent::launch)?;
    agents.iter().try_for_each(|agent| says(agent, "names 127.0.0.1"))?;
    std::thread::sleep(std::time::Duration::from_secs(5));
    same((writes(&cluster), map(&cluster)?), (1, loopback()))
}

fn each_mode_creates_and_replaces_only_what_it_may(lab: &Lab) -> Result<()> {
    let cluster = with_rights(Cluster::start(lab, 1, &[])?)?;
    let start = |dataplane, mode: &str| {
        lab.agent_on(dataplane, &cluster.addresses())?
            .user(User::Agent)?
            .flag(&format!("--calico-configmap={mode}"))
            .started()
    };
    let _never = start(Dataplane::Proxy, "never")?;
    says(&start(Dataplane::Proxy, "auto")?, "Calico is not installed")?;
    install_calico(&cluster)?;
    says(&start(Dataplane::Socket, "auto")?, "does not exist")?;
    for (host, verdict) in [("localhost", "names localhost:6443\""), ("192.0.2.11", "which is not a VIP")] {
        set_map(&cluster, &json!({HOST: host, PORT: "6443"}))?;
        says(&start(Dataplane::Proxy, "auto")?, verdict)?;
    }
    same(writes(&cluster), 0)?;
    for (before, dataplane, mode) in [
        ("other", Dataplane::Socket, "always"),
        ("missing", Dataplane::Socket, "always"),
        ("missing", Dataplane::Proxy, "auto"),
        ("empty", Dataplane::Socket, "auto"),
    ] {
        match before {
            "missing" => drop(cluster.kubectl(&format!("-n kube-system delete configmap {NAME}"))?),
            "empty" => set_map(&cluster, &json!({}))?,
            _ => {}
        }
        says(&start(dataplane, mode)?, "names 127.0.0.1")?;
        same(map(&cluster)?, loopback())?;
    }
    same(writes(&cluster), 4)
}

fn under_the_operator_only_always_writes_and_never_loopback(lab: &Lab) -> Result<()> {
    let cluster = with_rights(Cluster::start(lab, 1, &[])?)?;
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let version = json!({"name": "v1", "served": true, "storage": true, "schema": schema});
    cluster.apply(&json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": "installations.operator.tigera.io"},
        "spec": {"group": "operator.tigera.io", "scope": "Cluster", "names": {"plural": "installations", "kind": "Installation"}, "versions": [version]}}))?;
    eventually("the operator's group", || cluster.kubectl("get --raw /apis/operator.tigera.io"))?;
    cluster.kubectl("create namespace tigera-operator")?;
    cluster.kubectl(&format!("-n tigera-operator create configmap {NAME}"))?;
    let start = |name, vips: &[_], mode: &str| {
        lab.agent(&lab.node(name)?, vips, &cluster.addresses())?
            .user(User::Agent)?
            .flag(&format!("--calico-configmap={mode}"))
            .started()
    };
    says(&start("auto", &[LOOPBACK_VIP, PACKET_VIP], "auto")?, "a write restarts calico-node everywhere")?;
    says(&start("loopback", &[LOOPBACK_VIP], "always")?, "needs a --vip that is not loopback")?;
    same(writes(&cluster), 0)?;
    says(&start("always", &[LOOPBACK_VIP, PACKET_VIP], "always")?, "names 198.51.100.1")?;
    same(map_in(&cluster, "tigera-operator")?, json!({HOST: "198.51.100.1", PORT: "6443"}))?;

    cluster.apply(
        &json!({"apiVersion": "operator.tigera.io/v1", "kind": "Installation", "metadata": {"name": "default"},
        "spec": {"calicoNetwork": {"bpfNetworkBootstrap": "Enabled"}}}),
    )?;
    let bootstrapped = start("bootstrap", &[PACKET_VIP], "always")?;
    says(&bootstrapped, "must not exist with bpfNetworkBootstrap")?;
    cluster.kubectl(&format!("-n tigera-operator delete configmap {NAME}"))?;
    says(&bootstrapped, "is not needed with bpfNetworkBootstrap")?;
    cluster.grant(&[("configmaps", &["get", "list", "watch", "create", "update"])])?;
    says(&start("unsure", &[PACKET_VIP], "always")?, "needs get on the Installation")?;
    has(&error_of(map_in(&cluster, "tigera-operator"))?, "NotFound")
}

fn lbctl_publishes_for_an_agent_without_rights_and_restores(lab: &Lab) -> Result<()> {
    let mut cluster = Cluster::prepare(lab, 2, &[])?;
    cluster.use_stock_certificate(1)?;
    cluster.launch(1)?;
    cluster.restart(0)?;
    cluster.wait_ready(1)?;
    let mut cluster = with_rights(cluster)?;
    let before = json!({HOST: "", "OTHER": "kept"});
    set_map(&cluster, &before)?;
    let agent = lab.agent_on(Dataplane::Socket, &cluster.addresses())?.user(User::Kubelet)?.started()?;
    let admin = lab.kubeconfig(User::Admin, LOOPBACK_VIP)?;
    let calico = |arguments: &str| agent.lbctl(&format!("calico {arguments} --kubeconfig {}", admin.display()));

    // One certificate that does not name the VIP is enough to stop both ways of writing.
    has(&error_of(calico("publish"))?, "add it to apiServer.certSANs")?;
    let entitled = lab.agent_on(Dataplane::Socket, &cluster.addresses())?.user(User::Agent)?.started()?;
    says(&entitled, "add it to apiServer.certSANs")?;
    drop(entitled);
    cluster.servers[1].stop(nix::sys::signal::Signal::SIGKILL)?;
    agent.wait_state(cluster.address(1), "refusing")?;

    says(&agent, "Calico is not installed")?;
    let denied = lab.agent_on(Dataplane::Proxy, &cluster.addresses())?.user(User::Kubelet)?;
    let denied = denied.flag("--calico-configmap=always").started()?;
    says(&denied, "forbidden: needs")?;
    has(&calico("publish --dry-run")?, "would name 127.0.0.1")?;
    same(map(&cluster)?, before.clone())?;
    has(&calico("publish")?, "rollout restart")?;
    installer(&cluster, &agent.host)?;
    same([&agent, &denied].map(|agent| agent.log().matches("forbidden: needs").count()), [0, 1])?;

    let entitled = lab.agent_on(Dataplane::Socket, &cluster.addresses())?.user(User::Agent)?.started()?;
    says(&entitled, "names 127.0.0.1")?;
    calico("restore")?;
    says(&entitled, "it was restored")?;
    same(map(&cluster)?, before)?;
    ensure!(calico("restore")?.contains("holds nothing that apiserver-lb wrote"), "a second restore changed it");
    Ok(())
}
