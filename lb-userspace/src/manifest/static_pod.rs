//! The static pod. It has every setting as a flag, so it needs no file beside it.

use std::{
    fs::File,
    io::ErrorKind,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use kube::config::Kubeconfig;
use serde_json::{Value, json};

use super::{CAPABILITIES, arguments, parent};
use crate::{
    config::{Announce, Config},
    sys::raw::TUN_DEVICE,
};

/// Where kubelet's kubeconfig keeps its certificate.
const KUBELET_PKI: &str = "/var/lib/kubelet/pki";
const DIRECTORY: &str = "DirectoryOrCreate";

struct Mount {
    name: String,
    on_host: PathBuf,
    /// This is the type of its `hostPath`.
    kind: &'static str,
    inside: PathBuf,
    read_only: bool,
}

impl Mount {
    fn directory(name: &str, on_host: &Path, inside: &Path, read_only: bool) -> Self {
        Self { name: name.into(), on_host: on_host.into(), kind: DIRECTORY, inside: inside.into(), read_only }
    }

    fn file(name: String, path: &Path) -> Self {
        Self { name, on_host: path.into(), kind: "File", inside: path.into(), read_only: true }
    }
}

/// Whether the pod can do with the file alone. For that we must be able to tell which other files it names.
fn is_mounted_alone(kubeconfig: &Path) -> bool {
    let is_denied = File::open(kubeconfig).is_err_and(|error| error.kind() == ErrorKind::PermissionDenied);
    kubeconfig.ends_with("kubelet.conf") && !is_denied
}

/// kubelet's kubeconfig lies beside the CA's key, and exists before kubelet starts any pod, so it is mounted alone. Any
/// other may come later or be replaced, which a pod sees only through the directory.
fn credentials(kubeconfig: &Path) -> Vec<Mount> {
    let (dir, pki) = (parent(kubeconfig), Path::new(KUBELET_PKI));
    let mut mounts = vec![Mount::directory("pki", pki, pki, true)];
    if !is_mounted_alone(kubeconfig) {
        mounts.insert(0, Mount::directory("kubeconfig", dir, dir, true));
        return mounts;
    }
    mounts.push(Mount::file("kubeconfig".into(), kubeconfig));
    let Kubeconfig { clusters, auth_infos, .. } = Kubeconfig::read_from(kubeconfig).unwrap_or_default();
    let authorities = clusters.into_iter().filter_map(|named| named.cluster?.certificate_authority);
    let users = auth_infos.into_iter().filter_map(|named| named.auth_info);
    let keys = users.flat_map(|user| [user.client_certificate, user.client_key, user.token_file]).flatten();
    let named = authorities.chain(keys).map(PathBuf::from).filter(|path| path.is_file() && !path.starts_with(pki));
    mounts.extend(named.enumerate().map(|(index, path)| Mount::file(format!("credential-{index}"), &path)));
    mounts
}

/// The pod sees the directory of each password file.
pub fn check_password_files(config: &Config) -> Result<()> {
    for path in config.floating.bgp_peers.iter().filter_map(|peer| peer.password_file.as_deref()) {
        let dir = parent(path);
        ensure!(
            dir.components().count() > 2 && !dir.ends_with("etc/kubernetes") && !dir.join("ca.key").exists(),
            "the pod would see all of {}: put the password in a directory of its own, such as /etc/apiserver-lb",
            dir.display()
        );
    }
    Ok(())
}

pub fn warning(config: &Config) -> Option<String> {
    let kubeconfig = config.kubeconfig.as_deref().filter(|path| !is_mounted_alone(path))?;
    let dir = parent(kubeconfig);
    (dir == Path::new("/etc/kubernetes") || ["pki", "ssl"].iter().any(|keys| dir.join(keys).join("ca.key").exists()))
        .then(|| {
            format!(
                "the pod sees all of {}, which on a control-plane node holds the CA's key: \
             give kubelet.conf as the kubeconfig, and run this as root",
                dir.display()
            )
        })
}

pub fn render(config: &Config, image: &str) -> Value {
    // AppArmor denies a container writes under /sys/fs/bpf, and its own /sys/fs/cgroup may not be the host's.
    let (bpffs, cgroups) = (Path::new("/host/bpf"), Path::new("/host/cgroup"));
    let mut inside = config.clone();
    inside.dirs.pins = bpffs.join(config.dirs.pins.file_name().unwrap_or_default());
    inside.cgroup = config.cgroup.as_ref().map(|_| cgroups.into());
    let mut mounts = vec![
        Mount::directory("bpffs", &config.dirs.pins, &inside.dirs.pins, false),
        Mount::directory("cgroup", config.cgroup.as_deref().unwrap_or(Path::new("/sys/fs/cgroup")), cgroups, true),
        Mount::directory("state", &config.dirs.state, &config.dirs.state, false),
    ];
    if config.floating.announce == Announce::Route {
        let devices = parent(Path::new(TUN_DEVICE));
        mounts.push(Mount::directory("tun", devices, devices, true));
    }
    let passwords = config.floating.bgp_peers.iter().filter_map(|peer| peer.password_file.as_deref());
    // A file that is mounted alone is not seen to be replaced, and one that is missing keeps the pod from starting.
    let directory = |(index, dir)| Mount::directory(&format!("bgp-password-{index}"), dir, dir, true);
    let passwords = passwords.map(parent).enumerate().map(directory);
    for mount in config.kubeconfig.as_deref().into_iter().flat_map(credentials).chain(passwords) {
        if mounts.iter().all(|earlier| earlier.inside != mount.inside) {
            mounts.push(mount);
        }
    }
    let volume = |mount: &Mount| json!({"name": mount.name, "hostPath": {"path": mount.on_host, "type": mount.kind}});
    let mount = |mount: &Mount| json!({"name": mount.name, "mountPath": mount.inside, "readOnly": mount.read_only});
    let health = config.health_addr;
    let probe = |path, period, failures| {
        let mut get = json!({"path": path, "port": health.port()});
        if !health.ip().is_unspecified() {
            get["host"] = json!(health.ip());
        }
        json!({"httpGet": get, "periodSeconds": period, "timeoutSeconds": 5, "failureThreshold": failures})
    };
    // kubelet would take `$(NAME)` for a variable, and `$$` for one dollar sign.
    let args: Vec<_> = arguments::of(&inside, None).iter().map(|argument| argument.replace('$', "$$")).collect();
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
                    "seccompProfile": {"type": "RuntimeDefault"},
                },
                "livenessProbe": probe("/healthz", 10, 6),
                "readinessProbe": probe("/readyz", 5, 3),
                "volumeMounts": mounts.iter().map(mount).collect::<Vec<_>>(),
            }],
            "volumes": mounts.iter().map(volume).collect::<Vec<_>>(),
        },
    })
}
