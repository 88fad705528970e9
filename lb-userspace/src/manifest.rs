//! `apiserver-lb manifest`: a static pod or a systemd unit for a configuration. Both spell every setting out as a flag,
//! so they need no file beside them.

use std::path::{Path, PathBuf, absolute};

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use serde_json::{Value, json};

use crate::config::{self, Config, DirFlags, Dirs, name_of};

pub const EXAMPLES: &str = "\
Examples:
  apiserver-lb manifest static-pod --backend 192.0.2.11,192.0.2.12,192.0.2.13 \\
      --kubeconfig /etc/kubernetes/kubelet.conf > /etc/kubernetes/manifests/apiserver-lb.yaml

  apiserver-lb manifest systemd --config /etc/apiserver-lb.yaml > /etc/systemd/system/apiserver-lb.service";

const CAPABILITIES: [&str; 4] = ["BPF", "NET_ADMIN", "NET_RAW", "PERFMON"];
/// Where kubelet's kubeconfig keeps its certificate.
const KUBELET_PKI: &str = "/var/lib/kubelet/pki";

#[derive(Clone, Copy, ValueEnum)]
enum Kind {
    StaticPod,
    Systemd,
}

#[derive(Args)]
pub struct Form {
    kind: Kind,
    /// The static pod's image
    #[arg(long, default_value = concat!("localhost/apiserver-lb:", env!("CARGO_PKG_VERSION")))]
    image: String,
}

impl Form {
    pub fn render(&self, config: &Config) -> Result<String> {
        let mut config = config.clone();
        let Config { kubeconfig, cgroup, dirs, .. } = &mut config;
        for path in kubeconfig.iter_mut().chain(cgroup).chain([&mut dirs.pins, &mut dirs.state]) {
            *path = absolute(&path)?;
            path.to_str().with_context(|| format!("invalid value '{}': expected a path in UTF-8", path.display()))?;
        }
        match self.kind {
            Kind::StaticPod => Ok(serde_saphyr::to_string(&static_pod(&config, &self.image))?),
            Kind::Systemd => Ok(unit(&config, &std::env::current_exe()?)),
        }
    }
}

/// `run`, and each setting that is not at its default.
fn arguments(config: &Config) -> Vec<String> {
    fn choice<T: ValueEnum + Default + PartialEq>(value: &T) -> Option<String> {
        (*value != T::default()).then(|| name_of(value))
    }
    fn list(items: &[impl ToString]) -> Option<String> {
        (!items.is_empty()).then(|| items.iter().map(ToString::to_string).collect::<Vec<_>>().join(","))
    }
    let path = |path: Option<&PathBuf>| path.map(|path| path.display().to_string());
    // Naming every field makes a new setting a compile error here.
    let Config {
        given_vips,
        seeds,
        intercept,
        kubeconfig,
        discovery,
        dataplane,
        ingress_hook,
        interface,
        dead_after,
        calico,
        floating_vip,
        forward,
        health_addr,
        cgroup,
        log_format,
        log_level,
        dirs,
    } = config;
    let usual = Dirs::from(DirFlags::default());
    let flags = [
        ("vip", list(given_vips)),
        ("backend", list(seeds)),
        ("intercept", list(intercept)),
        ("kubeconfig", path(kubeconfig.as_ref())),
        ("discovery", choice(discovery)),
        ("dataplane", choice(dataplane)),
        ("ingress-hook", choice(ingress_hook)),
        ("interface", interface.clone()),
        ("dead-after", (*dead_after != config::DEAD_AFTER).then(|| format!("{}ms", dead_after.as_millis()))),
        ("calico-configmap", choice(calico)),
        ("floating-vip", floating_vip.map(|vip| vip.to_string())),
        ("forward", choice(forward)),
        ("health-addr", (*health_addr != config::HEALTH_ADDR).then(|| health_addr.to_string())),
        ("log-format", choice(log_format)),
        ("log-level", choice(log_level)),
        ("cgroup", path(cgroup.as_ref())),
        ("pin-dir", path(Some(&dirs.pins).filter(|&pins| *pins != usual.pins))),
        ("state-dir", path(Some(&dirs.state).filter(|&state| *state != usual.state))),
    ];
    ["run".into()]
        .into_iter()
        .chain(flags.into_iter().filter_map(|(name, value)| Some(format!("--{name}={}", value?))))
        .collect()
}

fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

fn static_pod(config: &Config, image: &str) -> Value {
    // AppArmor denies a container writes under /sys/fs/bpf, and its own /sys/fs/cgroup may not be the host's.
    let (bpffs, cgroups) = (Path::new("/host/bpf"), Path::new("/host/cgroup"));
    let mut inside = config.clone();
    inside.dirs.pins = bpffs.join(config.dirs.pins.file_name().unwrap_or_default());
    inside.cgroup = config.cgroup.as_ref().map(|_| cgroups.into());
    let mut mounts = vec![
        ("bpffs", parent(&config.dirs.pins), bpffs, false),
        ("cgroup", config.cgroup.as_deref().unwrap_or(Path::new("/sys/fs/cgroup")), cgroups, true),
        ("state", &config.dirs.state, &config.dirs.state, false),
    ];
    // Directories rather than files, since the files come later and are replaced when they rotate.
    let credentials =
        config.kubeconfig.iter().flat_map(|file| [("kubeconfig", parent(file)), ("pki", Path::new(KUBELET_PKI))]);
    for (name, dir) in credentials {
        if mounts.iter().all(|mount| mount.2 != dir) {
            mounts.push((name, dir, dir, true));
        }
    }
    let volume = |&(name, path, ..): &(&str, &Path, _, _)| json!({"name": name, "hostPath": {"path": path, "type": "DirectoryOrCreate"}});
    let mount = |&(name, _, path, read_only): &(&str, _, &Path, bool)| json!({"name": name, "mountPath": path, "readOnly": read_only});
    let health = config.health_addr;
    let probe = |path, period, failures| {
        let mut get = json!({"path": path, "port": health.port()});
        if !health.ip().is_unspecified() {
            get["host"] = json!(health.ip());
        }
        json!({"httpGet": get, "periodSeconds": period, "timeoutSeconds": 5, "failureThreshold": failures})
    };
    // kubelet would take `$(NAME)` for a variable.
    let args: Vec<_> = arguments(&inside).iter().map(|argument| argument.replace("$(", "$$(")).collect();
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "apiserver-lb", "namespace": "kube-system", "labels": {"k8s-app": "apiserver-lb"}},
        "spec": {
            "hostNetwork": true,
            "dnsPolicy": "Default",
            "priorityClassName": "system-node-critical",
            // Only the number makes kubelet stop a static pod last.
            "priority": 2_000_001_000,
            "containers": [{
                "name": "apiserver-lb",
                "image": image,
                "imagePullPolicy": "IfNotPresent",
                "args": args,
                "resources": {"requests": {"cpu": "25m", "memory": "32M"}},
                "securityContext": {
                    "allowPrivilegeEscalation": false,
                    "readOnlyRootFilesystem": true,
                    "capabilities": {"drop": ["ALL"], "add": CAPABILITIES},
                    "seLinuxOptions": {"type": "spc_t"},
                },
                "livenessProbe": probe("/healthz", 10, 6),
                "readinessProbe": probe("/readyz", 5, 3),
                "volumeMounts": mounts.iter().map(mount).collect::<Vec<_>>(),
            }],
            "volumes": mounts.iter().map(volume).collect::<Vec<_>>(),
        },
    })
}

/// One word of a unit file, in which `%` starts a specifier.
fn quoted(word: &str) -> String {
    let escaped = word.replace('%', "%%");
    let is_plain = word.chars().all(|c| c.is_ascii_alphanumeric() || "-_=/.,:[]%".contains(c));
    if is_plain {
        escaped
    } else {
        format!("\"{}\"", escaped.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
    }
}

fn unit(config: &Config, program: &Path) -> String {
    let command =
        |words: &[String]| words.iter().map(|word| quoted(word).replace('$', "$$")).collect::<Vec<_>>().join(" ");
    let start = command(&[vec![program.display().to_string()], arguments(config)].concat());
    let state = config.dirs.state.display().to_string();
    let state = match state.strip_prefix("/var/lib/") {
        Some(name) => format!("StateDirectory={}\nStateDirectoryMode=0700", quoted(name)),
        None => format!(
            "ExecStartPre=+mkdir -p {}\nReadWritePaths={}",
            command(std::slice::from_ref(&state)),
            quoted(&format!("-{state}"))
        ),
    };
    let bpffs = quoted(&format!("-{}", parent(&config.dirs.pins).display()));
    let capabilities = CAPABILITIES.map(|name| format!("CAP_{name}")).join(" ");
    format!(
        "\
[Unit]
Description=Node-local load balancer for the Kubernetes apiserver
After=network.target
Before=kubelet.service
StartLimitIntervalSec=0

[Service]
ExecStart={start}
Restart=always
RestartSec=100ms
RestartPreventExitStatus=2
LimitNOFILE=65536
OOMScoreAdjust=-997
{state}
ReadWritePaths={bpffs}
CapabilityBoundingSet={capabilities}
NoNewPrivileges=yes
ProtectSystem=strict
ProtectHome=read-only
ProtectClock=yes
ProtectControlGroups=yes
ProtectHostname=yes
ProtectKernelLogs=yes
ProtectKernelModules=yes
PrivateDevices=yes
LockPersonality=yes
MemoryDenyWriteExecute=yes
RestrictAddressFamilies=AF_UNIX AF_INET AF_INET6 AF_NETLINK AF_PACKET
RestrictNamespaces=yes
RestrictRealtime=yes
RestrictSUIDSGID=yes
SystemCallArchitectures=native
SystemCallFilter=@system-service bpf
SystemCallErrorNumber=EPERM

[Install]
WantedBy=multi-user.target
"
    )
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    fn parsed<'a>(words: impl IntoIterator<Item = &'a str>) -> Config {
        #[derive(Parser)]
        struct Run {
            #[command(flatten)]
            settings: config::Settings,
        }
        let settings = Run::parse_from(words).settings;
        Config::load(settings.flags, settings.dirs).unwrap()
    }

    #[test]
    fn every_setting_survives_the_trip_through_a_manifest() {
        let all = "run --vip 127.0.0.1:443,[::1]:443 --backend cp1,[2001:db8::12]:1 --kubeconfig /k/c --discovery off \
            --dataplane ebpf --ingress-hook xdp --interface bond0 --dead-after 1500ms --calico-configmap never \
            --floating-vip 192.0.2.250:6443 --forward local --health-addr 0.0.0.0:1 --log-format json --cgroup /c \
            --log-level debug --pin-dir /b/p --state-dir /s";
        for config in [all, "run --backend cp1"].map(|words| parsed(words.split_whitespace())) {
            assert_eq!(parsed(arguments(&config).iter().map(String::as_str)), config);
            let pod = static_pod(&config, "image");
            assert_eq!(serde_saphyr::from_str::<Value>(&serde_saphyr::to_string(&pod).unwrap()).unwrap(), pod);
        }
    }

    #[test]
    fn a_path_with_special_characters_stays_one_word_of_a_unit() {
        let unit = unit(&parsed(["run", "--kubeconfig", "/a b/\"100%\"$HOME"]), Path::new("/bin/lb"));
        assert!(unit.contains("\nExecStart=/bin/lb run \"--kubeconfig=/a b/\\\"100%%\\\"$$HOME\"\n"), "{unit}");
    }
}
