//! What Helm makes of values as people write them, with no cluster to ask, as under Argo CD.

use std::{fs, process::Command};

use anyhow::{Context, Result, ensure};
use lb_lab::{Lab, built, output};

use crate::common::*;

crate::scenarios![
    helm_refuses_exactly_the_values_that_the_agent_would,
    it_takes_the_usual_values_and_works_as_a_dependency
];

fn render(lab: &Lab, release: &str, chart: &std::path::Path, values: &str) -> Result<String> {
    let file = lab.dir.join("values.yaml");
    fs::write(&file, values)?;
    output(
        lab.switch
            .command("helm")
            .env("HOME", &lab.dir)
            .args(["template", release])
            .arg(chart)
            .arg("--values")
            .arg(file),
    )
}

fn helm_refuses_exactly_the_values_that_the_agent_would(lab: &Lab) -> Result<()> {
    let addresses = [
        "192.0.2.9",
        "192.0.2.9:443",
        "192.0.2.9/32",
        "192.0.2.9:0",
        "192.0.2.9:65536",
        "192.0.2.256:443",
        "0.0.0.0:443",
        "224.0.0.1:443",
        "127.0.0.2:443",
        "127.0.0.1:6443",
        "127.0.0.1:6480",
        "192.0.2.11:443",
        "2001:db8::9",
        "[2001:db8::9]:443",
        "[2001:db8:::9]:443",
        "[fe80::1]:443",
        "[::]:443",
        "api.example.com",
        "https://API.example.com:443/",
        "http://api",
        "a b",
        "api:",
        "true",
        "192.0.2.9:443,[2001:db8::9]:443",
        "192.0.2.8:443,192.0.2.9:443",
        "192.0.2.9:443,[2001:db8::9]:444",
    ];
    let settings = [
        ("--backend", "backends: ['VALUE']"),
        ("--intercept", "intercept: 'VALUE'"),
        ("--vip", "vips: ['VALUE']"),
        ("--floating-vip", "floatingVip: {address: 'VALUE'}"),
        ("--health-addr", "healthAddress: 'VALUE'"),
    ];
    let mut disagreements = Vec::new();
    for (flag, values) in settings {
        let (seed, backends) =
            if flag == "--backend" { (None, "") } else { (Some("--backend=192.0.2.11"), "backends: [192.0.2.11]\n") };
        for value in addresses {
            let agent = output(
                Command::new(built("apiserver-lb")?)
                    .args(["manifest", "systemd", &format!("{flag}={value}")])
                    .args(seed),
            );
            let helm =
                render(lab, "lb", &source("deploy/chart"), &format!("{backends}{}", values.replace("VALUE", value)));
            if agent.is_ok() != helm.is_ok() {
                disagreements.push(format!("{flag}={value}: {:?}", agent.and(helm).err()));
            }
        }
    }
    same(disagreements, [""; 0])?;

    let bgp = |settings: &str| format!("floatingVip: {{address: '192.0.2.9:443', announce: bgp, bgp: {{{settings}}}}}");
    for (values, cause) in [
        ("intercept: true".into(), "expected auto, off or HOST[:PORT]"),
        ("extraArgs: [--dead-afterr=1s]".into(), "no such flag"),
        ("floatingVip: {address: '192.0.2.9:443', announce: route, routeTable: 255}".into(), "routeTable"),
        ("updateStrategy: {rollingUpdate: {maxSurge: 1}}".into(), "maxSurge"),
        (bgp("asn: 23456, peers: [{address: 192.0.2.1, asn: 1}]"), "expected an AS number"),
        (bgp("asn: 1, peers: [{address: 192.0.2.1, asn: 0}]"), "expected an AS number"),
        (bgp("asn: 1, peers: [{address: router, asn: 2}]"), "expected an IP address"),
    ] {
        has(&error_of(render(lab, "lb", &source("deploy/chart"), &values)).context(values)?, cause)?;
    }
    render(
        lab,
        "lb",
        &source("deploy/chart"),
        &bgp("asn: AS1.2, peers: [{address: '[2001:db8::1]:179', asn: 4200000000}], nodes: {cp1: }"),
    )?;

    let help = output(Command::new(built("apiserver-lb")?).args(["run", "--help"]))?;
    let mut flags: Vec<_> =
        help.lines().filter_map(|line| line.split_whitespace().next().filter(|word| word.starts_with("--"))).collect();
    flags.sort_unstable();
    same(flags, Vec::from_iter(fs::read_to_string(source("deploy/chart/files/flags.txt"))?.lines()))
}

fn it_takes_the_usual_values_and_works_as_a_dependency(lab: &Lab) -> Result<()> {
    let chart = source("deploy/chart");
    let plain = render(lab, "apiserver-lb", &chart, "")?;
    has(&plain, "--intercept=auto")?;
    ensure!(!plain.contains("--backend"), "{plain}");
    for off in ["intercept: off", "intercept: 'off'", "intercept: ''", "intercept: []", "intercept: null"] {
        ensure!(!render(lab, "lb", &chart, off)?.contains("--intercept"), "{off}");
    }

    let digest = format!("sha256:{}", "0".repeat(64));
    let values = format!(
"{{image: {{tag: 20270101, digest: '{digest}'}}, pods: off, podAnnotations: {{a: b}}, priorityClassName: high, commonLabels: {{team: x}},
          podLabels: {{c: d, app.kubernetes.io/name: other}}, extraEnv: [{{name: E, value: f}}], updateStrategy: {{rollingUpdate: {{maxUnavailable: 7}}}},
          affinity: {{nodeAffinity: {{requiredDuringSchedulingIgnoredDuringExecution: {{nodeSelectorTerms: [{{matchExpressions: [{{key: pool, operator: Exists}}]}}]}}}}}}}}"
);
    let rendered = render(lab, "lb", &chart, &values)?;
    let words = rendered.split_whitespace().collect::<Vec<_>>().join(" ");
    for part in [
        &format!("apiserver-lb:20270101@{digest}"),
        "--pods=off",
        "a: b",
        "priorityClassName: \"high\"",
        "name: E",
        "maxUnavailable: 7",
        "app.kubernetes.io/name: apiserver-lb c: d team: x",
        "operator: DoesNotExist - key: pool operator: Exists",
    ] {
        has(&words, part)?;
    }
    let test =
        rendered.split("---").find(|object| object.contains("apiserver-lb/hook: test")).context("there is no test")?;
    ensure!(!test.contains("pool"), "the workers that are left out would not be tested: {test}");
    // The nodes that the affinity leaves out would be sent to a VIP that nothing serves.
    ensure!(!rendered.contains("--calico-configmap=auto"), "{rendered}");

    let parent = lab.dir.join("platform");
    fs::create_dir_all(parent.join("charts"))?;
    output(Command::new("cp").arg("-rT").arg(&chart).arg(parent.join("charts/apiserver-lb")))?;
    let dependency = "{name: apiserver-lb, version: '*', condition: apiserver-lb.enabled}";
    fs::write(
        parent.join("Chart.yaml"),
        format!("{{apiVersion: v2, name: platform, version: 1.0.0, dependencies: [{dependency}]}}"),
    )?;
    let rendered = render(lab, "platform", &parent, "{global: {x: y}, apiserver-lb: {enabled: true}}")?;
    has(&rendered, "--release=platform-apiserver-lb")?;
    ensure!(!rendered.contains("name: platform\n"), "{rendered}");
    Ok(())
}
