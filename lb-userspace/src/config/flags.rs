//! The settings as they are given, before any default applies.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use lb_core::model::Seed;

use super::{
    LONGEST_LIST,
    floating::FloatingFlags,
    values::{self, InterceptTarget, Prefer},
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum Discovery {
    #[default]
    Auto,
    Off,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum Pods {
    #[default]
    Auto,
    Off,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum Switch {
    #[value(aliases = ["true", "yes", "1"])]
    On,
    #[default]
    #[value(aliases = ["false", "no", "0"])]
    Off,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum DataplaneChoice {
    #[default]
    Auto,
    Ebpf,
    Proxy,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum IngressHook {
    #[default]
    Tc,
    Xdp,
    XdpGeneric,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum CalicoMode {
    #[default]
    Auto,
    Always,
    Never,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum LogLevel {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
    Trace,
}

/// Where an agent keeps its things, and so where `lbctl` looks.
#[derive(Args, Clone, Debug, Default)]
pub struct DirFlags {
    /// Pinned links and maps, on a bpffs [default: /sys/fs/bpf/apiserver-lb]
    #[arg(long, global = true, env = "APISERVER_LB_PIN_DIR", value_name = "DIR")]
    pub(super) pin_dir: Option<PathBuf>,
    /// The backend cache and the control socket [default: /var/lib/apiserver-lb]
    #[arg(long, global = true, env = "APISERVER_LB_STATE_DIR", value_name = "DIR")]
    pub(super) state_dir: Option<PathBuf>,
}

#[derive(Args, Clone, Debug, Default)]
pub struct Flags {
    /// A YAML file with these settings as keys. Flags and variables win over it. It is read again when it changes
    #[arg(long, env = "APISERVER_LB_CONFIG", value_name = "FILE")]
    pub(super) config: Option<PathBuf>,
    /// An address to serve; repeatable [default: 127.0.0.1:6443, and [::1]:6443 where IPv6 is on]
    #[arg(long, env = "APISERVER_LB_VIP", value_name = "ADDR:PORT", value_delimiter = ',', value_parser = values::vip)]
    pub(super) vip: Vec<SocketAddr>,
    /// An apiserver to start from; repeatable, or with commas. The port defaults to 6443, or to 443 after https://
    #[arg(long, env = "APISERVER_LB_BACKEND", value_name = "HOST[:PORT]", value_delimiter = ',', value_parser = values::seed)]
    pub(super) backend: Vec<Seed>,
    /// The cluster's existing endpoint, whose connections then go straight to the apiservers; repeatable, or with commas.
    /// `auto` is what this node's kubelet and kube-proxy dial
    #[arg(long, env = "APISERVER_LB_INTERCEPT", value_name = "HOST[:PORT]|auto", value_delimiter = ',', value_parser = values::endpoint)]
    pub(super) intercept: Vec<InterceptTarget>,
    /// Whether the clients of the `kubernetes` Service get failover and drains too [default: auto]
    #[arg(long, env = "APISERVER_LB_PODS", ignore_case = true)]
    pub(super) pods: Option<Pods>,
    /// On a control-plane node: cordoning one drains its apiserver, and uncordoning undoes that and rebalances [default: off]
    #[arg(long, env = "APISERVER_LB_DRAIN_ON_CORDON", ignore_case = true, num_args = 0..=1, default_missing_value = "on")]
    pub(super) drain_on_cordon: Option<Switch>,
    /// Credentials for discovery. The file may appear later [default: the pod's service account, else none]
    #[arg(long, env = "APISERVER_LB_KUBECONFIG", value_name = "FILE")]
    pub(super) kubeconfig: Option<PathBuf>,
    /// Whether to follow the cluster's endpoints; `off` uses the seeds alone [default: auto]
    #[arg(long, env = "APISERVER_LB_DISCOVERY", ignore_case = true)]
    pub(super) discovery: Option<Discovery>,
    /// `auto` falls back from eBPF to the proxy; `ebpf` fails instead [default: auto]
    #[arg(long, env = "APISERVER_LB_DATAPLANE", ignore_case = true)]
    pub(super) dataplane: Option<DataplaneChoice>,
    /// Where the packet dataplane takes arriving packets [default: tc]
    #[arg(long, env = "APISERVER_LB_INGRESS_HOOK", ignore_case = true)]
    pub(super) ingress_hook: Option<IngressHook>,
    /// The floating VIP's LAN; without one, the only interface for the packet dataplane [default: from the routes]
    #[arg(long, env = "APISERVER_LB_INTERFACE", value_name = "NAME", value_parser = values::interface)]
    pub(super) interface: Option<String>,
    /// Confirmed silence after which a backend's waiting clients are moved. Idle ones get five times as long [default: 1s]
    #[arg(long, env = "APISERVER_LB_DEAD_AFTER", value_name = "DURATION", value_parser = values::dead_after)]
    pub(super) dead_after: Option<Duration>,
    /// Which ready backends get new connections first: those in these networks, or those with the shortest round trips
    #[arg(long, env = "APISERVER_LB_PREFER", value_name = "near|CIDR", value_delimiter = ',', value_parser = values::prefer)]
    pub(super) prefer: Vec<Prefer>,
    /// When to write Calico's kubernetes-services-endpoint ConfigMap [default: auto]
    #[arg(long, env = "APISERVER_LB_CALICO_CONFIGMAP", ignore_case = true)]
    pub(super) calico_configmap: Option<CalicoMode>,
    #[command(flatten)]
    pub(super) floating: FloatingFlags,
    /// Where /healthz, /readyz, /metrics and /summary are served [default: 127.0.0.1:6480]
    #[arg(long, env = "APISERVER_LB_HEALTH_ADDR", value_name = "ADDR:PORT", value_parser = values::listen_address)]
    pub(super) health_addr: Option<SocketAddr>,
    /// The cgroup whose sockets a loopback VIP covers [default: the root of the host's cgroup2 hierarchy]
    #[arg(long, env = "APISERVER_LB_CGROUP", value_name = "DIR")]
    pub(super) cgroup: Option<PathBuf>,
    /// The form of the log on standard error [default: text]
    #[arg(long, env = "APISERVER_LB_LOG_FORMAT", ignore_case = true)]
    pub(super) log_format: Option<LogFormat>,
    /// How much to log; `debug` adds the evidence behind each decision [default: info]
    #[arg(long, env = "APISERVER_LB_LOG_LEVEL", ignore_case = true)]
    pub(super) log_level: Option<LogLevel>,
}

impl Flags {
    /// Refuses a list that is far too long, before any time goes into its values.
    pub(super) fn check_lengths(&self) -> Result<()> {
        for (name, count) in [
            ("vip", self.vip.len()),
            ("backend", self.backend.len()),
            ("intercept", self.intercept.len()),
            ("prefer", self.prefer.len()),
            ("bgp-peer", self.floating.bgp_peer.len()),
        ] {
            ensure!(count <= LONGEST_LIST, "--{name} has {count} values: expected at most {LONGEST_LIST}");
        }
        Ok(())
    }
}

/// Everything that the agent takes.
#[derive(Args, Clone)]
pub struct Settings {
    #[command(flatten)]
    pub flags: Flags,
    #[command(flatten)]
    pub dirs: DirFlags,
}
