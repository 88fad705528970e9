//! What `plan.yml` makes of inventories as kubespray's users have them.

use std::{fs, net::TcpListener};

use anyhow::{Context, Result};
use lb_lab::{Ansible, Cluster, Lab, Machine, manual, merged, output};
use serde_json::{Map, Value, json};

use crate::{
    common::*,
    kubespray::{control_plane, point_kube_proxy_at},
};

crate::scenarios![
    the_seeds_are_kubesprays_in_each_layout_of_the_inventory,
    each_setting_becomes_a_flag_or_is_refused_by_name,
    a_port_is_a_vip_only_while_a_client_is_pointed_at_it,
    the_collection_installs_from_an_archive_and_from_git,
];

const OURS: &str = "group_vars/all/ours.json";
const SETTINGS: &str = "group_vars/k8s_cluster/k8s-cluster.json";

/// A machine that has not joined, with a default route in each family.
fn new_machine<'a>(lab: &'a Lab, name: &str, number: u8) -> Result<Machine<'a>> {
    let machine = Machine::new(lab, lab.host(name, number)?, "localhost:6443")?;
    machine
        .sh("rm /etc/kubernetes/*.conf; ip route add default via 192.0.2.1; ip -6 route add default via 2001:db8::1")?;
    Ok(machine)
}

/// Each host is a name, a machine and its own variables. Those whose names start with `cp` are the control plane.
fn list(ansible: &Ansible, hosts: &[(&str, &Machine, Value)]) -> Result<Value> {
    ansible.write(OURS, &json!({"loadbalancer_apiserver_type": "apiserver-lb"}))?;
    let group = |is_control_plane: bool| {
        let members = hosts.iter().filter(|(name, ..)| name.starts_with("cp") == is_control_plane);
        let host = |(name, machine, variables): &(&str, &Machine, Value)| {
            let reached = merged(ansible.enter(machine), &json!({"apiserver_lb_extra_args": []}));
            (name.to_string(), merged(reached, variables))
        };
        json!({"hosts": members.map(host).collect::<Map<_, _>>()})
    };
    let groups = json!({"kube_control_plane": group(true), "kube_node": group(false)});
    ansible.write("hosts.json", &json!({"all": {"children": groups}})).map(|()| groups)
}

/// What `plan.yml` printed, also if it refused a node.
struct Plans(String);

impl Plans {
    fn new(ansible: &Ansible, arguments: &[&str]) -> Self {
        Self(ansible.play("plan.yml", arguments).unwrap_or_else(|error| error.to_string()))
    }

    fn of(&self, host: &str) -> Result<Value> {
        let shown =
            self.0.split_once("Show the plan").and_then(|(_, shown)| shown.split_once(&format!("[{host}] => ")));
        let (_, rest) = shown.with_context(|| self.0.clone())?;
        let mut printed = serde_json::Deserializer::from_str(rest).into_iter::<Value>();
        Ok(printed.next().context("the plan is empty")??["msg"].take())
    }

    fn words(&self, host: &str, pointer: &str) -> Result<Vec<String>> {
        let plan = self.of(host)?;
        Ok(serde_json::from_value(plan.pointer(pointer).context("the plan lacks a part")?.clone())?)
    }

    /// The future flags of a node that is not refused, of those for which `is_wanted` holds.
    fn flags(&self, host: &str, is_wanted: impl Fn(&str) -> bool) -> Result<String> {
        same(self.refusals(host)?, "").with_context(|| host.to_owned())?;
        let flags = self.words(host, "/future/flags")?.into_iter();
        Ok(flags.filter(|flag| is_wanted(flag.split('=').next().unwrap_or_default())).collect::<Vec<_>>().join(" "))
    }

    fn flag(&self, host: &str, name: &str) -> Result<String> {
        Ok(self.flags(host, |flag| flag == name)?.replace(&format!("{name}="), ""))
    }

    fn refusals(&self, host: &str) -> Result<String> {
        Ok(self.words(host, "/refusals")?.join(" "))
    }
}

fn the_seeds_are_kubesprays_in_each_layout_of_the_inventory(lab: &Lab) -> Result<()> {
    let ansible = Ansible::new(lab)?;
    let (first, second) = (new_machine(lab, "cp1", 11)?, new_machine(lab, "cp2", 12)?);
    let behind_nat =
        json!({"ip": "10.0.0.3", "access_ip": "203.0.113.3", "ip6": "fd00::3", "access_ip6": "2001:db8:1::3"});
    let hosts = [
        ("cp1", &first, json!({})),
        ("cp2", &second, json!({})),
        ("cp3", &second, behind_nat),
        ("worker", &second, json!({})),
    ];
    let mut groups = list(&ansible, &hosts)?;
    ansible.write(SETTINGS, &json!({"kube_apiserver_port": 7443}))?;
    let seeds = "192.0.2.11:7443,192.0.2.12:7443,203.0.113.3:7443";

    // The sample's groups, first with no facts about the control plane, and then with all of them cached.
    same(Plans::new(&ansible, &["--limit", "worker"]).flag("worker", "--backend")?, seeds)?;
    let plans = Plans::new(&ansible, &["--limit", "cp1,cp3"]);
    same(plans.flag("cp1", "--backend")?, seeds)?;
    same(plans.flag("cp3", "--backend")?, format!("{seeds},10.0.0.3:7443"))?;

    // kubespray's own cached addresses count for a node outside the limit, and are stale for one within it.
    for (host, address) in [("cp1", "192.0.2.101"), ("cp2", "192.0.2.102")] {
        let file = ansible.fact_cache().join(host);
        let facts =
            merged(serde_json::from_slice(&fs::read(&file)?)?, &json!({"main_ip": address, "main_access_ip": address}));
        fs::write(file, facts.to_string())?;
    }
    let seeds = Plans::new(&ansible, &["--limit", "cp1"]).flag("cp1", "--backend")?;
    same(seeds, "192.0.2.11:7443,192.0.2.102:7443,203.0.113.3:7443")?;

    fs::remove_dir_all(ansible.fact_cache())?;
    groups["k8s_cluster"] = json!({"children": {"kube_control_plane": {}, "kube_node": {}}});
    ansible.write("hosts.json", &json!({"all": {"children": groups}}))?;
    ansible.write(SETTINGS, &json!({"ipv4_stack": false, "ipv6_stack": true}))?;
    let plans = Plans::new(&ansible, &["--limit", "worker"]);
    same(plans.flag("worker", "--backend")?, "[2001:db8::11]:6443,[2001:db8::12]:6443,[2001:db8:1::3]:6443")?;
    same(plans.flag("worker", "--vip")?, "127.0.0.1:6443,[::1]:6443")?;
    same(first.sh("ls -A /usr/local/bin /etc/kubernetes | grep apiserver-lb || true")?, "")
}

fn each_setting_becomes_a_flag_or_is_refused_by_name(lab: &Lab) -> Result<()> {
    let floating = |more: Value| merged(json!({"kube_vip_address": "192.0.2.250"}), &more);
    let bgp = |more: Value| floating(merged(json!({"kube_vip_bgp_enabled": true, "kube_vip_interface": "lo"}), &more));
    let outer = json!({"loadbalancer_apiserver_localhost": true, "loadbalancer_apiserver": {"address": "192.0.2.250", "port": 9443}});
    let masquerade = json!({"kube_vip_lb_enable": true, "kube_vip_lb_fwdmethod": "masquerade"});
    let accepted = [
        (
            "health",
            json!({"loadbalancer_apiserver_healthcheck_port": 8081, "enable_dual_stack_networks": "yes"}),
            "--vip=127.0.0.1:6443,[::1]:6443 --health-addr=127.0.0.1:8081",
        ),
        ("kube-proxy", json!({"loadbalancer_apiserver_port": "8443"}), "--vip=127.0.0.1:8443,127.0.0.1:6443"),
        (
            "cilium",
            json!({"loadbalancer_apiserver_port": 8443, "kube_network_plugin": "cilium", "cilium_kube_proxy_replacement": true}),
            "--vip=127.0.0.1:8443",
        ),
        ("outer", floating(outer.clone()), "--vip=127.0.0.1:6443,127.0.0.1:9443"),
        (
            "cp-outer",
            floating(merged(outer.clone(), &masquerade)),
            "--vip=127.0.0.1:6443,127.0.0.1:9443 --floating-vip=192.0.2.250:9443 --forward=masquerade",
        ),
        (
            "cp-both",
            json!({"kube_vip_address": "192.0.2.250, 2001:db8::250", "kube_vip_cidr": "32,128", "kube_vip_interface": "bond0",
                "kube_vip_leaseduration": 15, "apiserver_lb_ignored_settings": ["kube_vip_leaseduration"]}),
            "--vip=127.0.0.1:6443 --interface=bond0 --floating-vip=192.0.2.250:6443,[2001:db8::250]:6443",
        ),
        (
            "cp-kept",
            floating(
                json!({"kube_vip_enabled": true, "kube_vip_controlplane_enabled": true, "kube_vip_leaseduration": 15}),
            ),
            "--vip=127.0.0.1:6443",
        ),
        (
            "cp-bgp",
            bgp(
                json!({"kube_vip_local_as": 64501, "kube_vip_bgp_routerid": "{{ main_ip }}", "kube_vip_bgp_peeraddress": "192.0.2.3",
                "kube_vip_bgp_peerpass": "secret", "kube_vip_bgppeers": ["192.0.2.1:64500::false", "[2001:db8::1]:64502:secret:true"]}),
            ),
            "--vip=127.0.0.1:6443 --floating-vip=192.0.2.250:6443 --announce=bgp --bgp-asn=64501 --bgp-router-id=192.0.2.11 \
            --bgp-peer=192.0.2.1,asn=64500;2001:db8::1,asn=64502,password-file=/etc/apiserver-lb/kube-vip/peer-2,multihop;\
            192.0.2.3,asn=65000,password-file=/etc/apiserver-lb/kube-vip/peer-3",
        ),
    ];
    let refused = [
        (
            "nginx",
            json!({"loadbalancer_apiserver_type": "nginx", "loadbalancer_apiserver": {}, "loadbalancer_apiserver_keepalive_timeout": "1h"}),
            &[
                "Set loadbalancer_apiserver_type",
                "Set loadbalancer_apiserver_localhost",
                "counterpart of loadbalancer_apiserver_keepalive_timeout.",
            ][..],
        ),
        ("pod", merged(outer.clone(), &json!({"apiserver_lb_form": "static-pod"})), &["joins through localhost"]),
        (
            "cp-port",
            floating(merged(
                outer,
                &json!({"kube_vip_lb_enable": true, "kube_vip_services_enabled": true, "kube_vip_cidr": 24}),
            )),
            &["No apiserver listens", "counterpart of kube_vip_cidr, kube_vip_services_enabled."],
        ),
        (
            "cp-name",
            json!({"kube_vip_address": "api.example.com", "kube_vip_lb_enable": true, "kube_vip_lb_fwdmethod": "tunnel"}),
            &["Set kube_vip_address", "Set kube_vip_lb_fwdmethod"],
        ),
        (
            "cp-peers",
            bgp(
                json!({"kube_vip_arp_enabled": true, "kube_vip_bgp_sourceif": "eth1", "kube_vip_bgp_sourceip": "{{ kube_apiserver_address }}", "kube_vip_bgppeers": ["192.0.2.1:1:secret:false/x=y"]}),
            ),
            &[
                "Turn off kube_vip_arp_enabled",
                "counterpart of kube_vip_bgp_sourceif.",
                "each of kube_vip_bgppeers",
                "kube_vip_bgp_sourceip needs a variable",
            ],
        ),
    ];
    let (ansible, machine) = (Ansible::new(lab)?, new_machine(lab, "cp1", 11)?);
    let cases = accepted.iter().map(|(name, variables, _)| (name, variables));
    let cases = cases.chain(refused.iter().map(|(name, variables, _)| (name, variables)));
    list(&ansible, &cases.map(|(name, variables)| (*name, &machine, variables.clone())).collect::<Vec<_>>())?;
    let plans = Plans::new(&ansible, &[]);
    for (name, _, flags) in accepted {
        let is_particular = |flag: &str| !["--backend", "--kubeconfig", "--calico-configmap"].contains(&flag);
        same(plans.flags(name, is_particular)?, flags).context(name)?;
        // The agent takes them too.
        let mut manifest = machine.command(lb_lab::built("apiserver-lb")?);
        output(manifest.args(["manifest", "systemd"]).args(plans.words(name, "/future/flags")?))?;
    }
    for (name, _, cures) in refused {
        cures.iter().try_for_each(|cure| has(&plans.refusals(name)?, cure)).context(name)?;
    }
    same(plans.0.contains("secret"), false)
}

fn a_port_is_a_vip_only_while_a_client_is_pointed_at_it(lab: &Lab) -> Result<()> {
    let (cluster, ansible) = (Cluster::start(lab, 1, &[])?, Ansible::new(lab)?);
    let first = control_plane(&cluster)?;
    let [plain, ingress, served] =
        ["plain", "ingress", "served"].map(|name| Machine::new(lab, lab.node(name)?, "localhost:8443"));
    let (plain, ingress, served) = (plain?, ingress?, served?);
    let _listener = ingress.host.enter(|| Ok(TcpListener::bind("0.0.0.0:443")?))?;
    let mut manifest = served.command(lb_lab::built("apiserver-lb")?);
    let pod = output(manifest.args([
        "manifest",
        "static-pod",
        "--vip=127.0.0.1:8443,127.0.0.1:443",
        "--backend=192.0.2.11:443",
    ]))?;
    served.write("/etc/kubernetes/manifests/apiserver-lb.yml", pod)?;
    let allowed = json!({"apiserver_lb_drop_vips": ["127.0.0.1:443"]});
    list(
        &ansible,
        &[
            ("cp1", &first, json!({"ip": first.host.v4})),
            ("plain", &plain, json!({})),
            ("ingress", &ingress, json!({})),
            ("served", &served, json!({})),
            ("allowed", &served, allowed),
        ],
    )?;
    ansible.write(SETTINGS, &json!({"kube_apiserver_port": 443, "loadbalancer_apiserver_port": 8443}))?;

    point_kube_proxy_at(&cluster, "127.0.0.1:443")?;
    let plans = Plans::new(&ansible, &["--limit", "plain,ingress"]);
    same(plans.flag("plain", "--vip")?, "127.0.0.1:8443,127.0.0.1:443")?;
    has(&plans.refusals("ingress")?, "Another program listens on port 443")?;

    point_kube_proxy_at(&cluster, "localhost:8443")?;
    let plans = Plans::new(&ansible, &["--limit", "ingress,served,allowed"]);
    same([plans.flag("ingress", "--vip")?, plans.flag("allowed", "--vip")?], ["127.0.0.1:8443"; 2])?;
    has(&plans.refusals("served")?, r#"set apiserver_lb_drop_vips: ["127.0.0.1:443"]"#)?;
    same(plans.words("served", "/present/flags")?, ["--vip=127.0.0.1:8443,127.0.0.1:443", "--backend=192.0.2.11:443"])
}

fn the_collection_installs_from_an_archive_and_from_git(lab: &Lab) -> Result<()> {
    let (ansible, machine) = (Ansible::new(lab)?, new_machine(lab, "cp1", 11)?);
    list(&ansible, &[("cp1", &machine, json!({}))])?;
    let [from_archive, _] = manual::blocks("docs/kubespray.md", "Setting up")?;
    let from_git = "git init -q; git add deploy; git -c user.name=lab -c user.email=lab@example.com commit -qm deploy
        ansible-galaxy collection install \"git+file://$PWD#/deploy/ansible\"";
    output(ansible.command("cp").arg("-r").arg(source("deploy")).arg("."))?;
    let installed = lab.dir.join("ansible/collections");
    for commands in [&from_archive, from_git] {
        output(ansible.command("sh").args(["-ec", commands]))?;
        let rights =
            installed.join("ansible_collections/apiserver_lb/kubespray/roles/apiserver_lb/files/node-rights.yaml");
        same(fs::read_to_string(rights)?, fs::read_to_string(source("deploy/node-rights.yaml"))?)?;
        let plans = Plans(output(&mut ansible.playbook("apiserver_lb.kubespray.plan", &[]))?);
        same(plans.flag("cp1", "--backend")?, "192.0.2.11:6443")?;
        fs::remove_dir_all(&installed)?;
    }
    Ok(())
}
