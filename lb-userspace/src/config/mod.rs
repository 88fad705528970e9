//! Settings. Each is a flag, a variable and a key in a file, in that order of precedence.

pub mod bgp;
mod file;
mod floating;
pub mod values;

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use lb_common::{MAX_BACKENDS, MAX_ENDPOINTS, MAX_VIPS};
use lb_core::{intercept::Interceptor, model::address::covers, vip};
pub use values::{Endpoint, Seed};

use self::floating::FloatingFlags;
pub use self::floating::{Announce, FloatingConfig, Forward};
use crate::sys::network;

const DEAD_AFTER: Duration = Duration::from_secs(1);
const HEALTH_ADDR: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 6480);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum Discovery {
    #[default]
    Auto,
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
    pin_dir: Option<PathBuf>,
    /// The backend cache and the control socket [default: /var/lib/apiserver-lb]
    #[arg(long, global = true, env = "APISERVER_LB_STATE_DIR", value_name = "DIR")]
    state_dir: Option<PathBuf>,
}

#[derive(Args, Clone, Debug, Default)]
pub struct Flags {
    /// A YAML file with these settings as keys. Flags and variables win over it
    #[arg(long, env = "APISERVER_LB_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// An address to serve; repeatable [default: 127.0.0.1:6443, and [::1]:6443 where IPv6 is on]
    #[arg(long, env = "APISERVER_LB_VIP", value_name = "ADDR:PORT", value_delimiter = ',', value_parser = values::vip)]
    vip: Vec<SocketAddr>,
    /// An apiserver to start from; repeatable, or with commas. The port defaults to 6443
    #[arg(long, env = "APISERVER_LB_BACKEND", value_name = "HOST[:PORT]", value_delimiter = ',', value_parser = values::seed)]
    backend: Vec<Seed>,
    /// The cluster's existing endpoint, whose connections then go straight to the apiservers; repeatable, or with commas.
    /// `auto` is the kubeconfig's server, or else the one in kube-public/cluster-info
    #[arg(long, env = "APISERVER_LB_INTERCEPT", value_name = "HOST[:PORT]|auto", value_delimiter = ',', value_parser = values::endpoint)]
    intercept: Vec<Endpoint>,
    /// Credentials for discovery. The file may appear later [default: the pod's service account, else none]
    #[arg(long, env = "APISERVER_LB_KUBECONFIG", value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Whether to follow the cluster's endpoints; `off` uses the seeds alone [default: auto]
    #[arg(long, env = "APISERVER_LB_DISCOVERY", ignore_case = true)]
    discovery: Option<Discovery>,
    /// `auto` falls back from eBPF to the proxy; `ebpf` fails instead [default: auto]
    #[arg(long, env = "APISERVER_LB_DATAPLANE", ignore_case = true)]
    dataplane: Option<DataplaneChoice>,
    /// Where the packet dataplane takes arriving packets [default: tc]
    #[arg(long, env = "APISERVER_LB_INGRESS_HOOK", ignore_case = true)]
    ingress_hook: Option<IngressHook>,
    /// The floating VIP's LAN; without one, the only interface for the packet dataplane [default: from the routes]
    #[arg(long, env = "APISERVER_LB_INTERFACE", value_name = "NAME", value_parser = values::interface)]
    interface: Option<String>,
    /// Confirmed silence after which a backend's connections are reset [default: 1s]
    #[arg(long, env = "APISERVER_LB_DEAD_AFTER", value_name = "DURATION", value_parser = values::dead_after)]
    dead_after: Option<Duration>,
    /// When to write Calico's kubernetes-services-endpoint ConfigMap [default: auto]
    #[arg(long, env = "APISERVER_LB_CALICO_CONFIGMAP", ignore_case = true)]
    calico_configmap: Option<CalicoMode>,
    #[command(flatten)]
    floating: FloatingFlags,
    /// Where /healthz, /readyz and /metrics are served [default: 127.0.0.1:6480]
    #[arg(long, env = "APISERVER_LB_HEALTH_ADDR", value_name = "ADDR:PORT", value_parser = values::listen_address)]
    health_addr: Option<SocketAddr>,
    /// The cgroup whose sockets a loopback VIP covers [default: the root of the host's cgroup2 hierarchy]
    #[arg(long, env = "APISERVER_LB_CGROUP", value_name = "DIR")]
    cgroup: Option<PathBuf>,
    /// The form of the log on standard error [default: text]
    #[arg(long, env = "APISERVER_LB_LOG_FORMAT", ignore_case = true)]
    log_format: Option<LogFormat>,
    /// How much to log; `debug` adds the evidence behind each decision [default: info]
    #[arg(long, env = "APISERVER_LB_LOG_LEVEL", ignore_case = true)]
    log_level: Option<LogLevel>,
}

/// Everything that the agent takes.
#[derive(Args)]
pub struct Settings {
    #[command(flatten)]
    pub flags: Flags,
    #[command(flatten)]
    pub dirs: DirFlags,
}

/// The `--config` file, and the settings as they are with only that, and with all but that.
pub struct ConfigFile {
    pub path: PathBuf,
    pub alone: Config,
    pub without: Config,
}

impl Settings {
    pub fn file(&self) -> Result<Option<ConfigFile>> {
        let Some(path) = self.flags.config.clone() else { return Ok(None) };
        let alone = Config::merge(Default::default(), file::read(&path)?);
        let without = Config::merge((self.flags.clone(), self.dirs.clone()), Default::default());
        Ok(Some(ConfigFile { path, alone, without }))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Dirs {
    pub pins: PathBuf,
    pub state: PathBuf,
}

impl From<DirFlags> for Dirs {
    fn from(flags: DirFlags) -> Self {
        Self {
            pins: flags.pin_dir.unwrap_or_else(|| "/sys/fs/bpf/apiserver-lb".into()),
            state: flags.state_dir.unwrap_or_else(|| "/var/lib/apiserver-lb".into()),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    /// This is empty when none was given: see [`Config::local_vips`].
    pub given_vips: Vec<SocketAddr>,
    pub seeds: Vec<Seed>,
    pub intercept: Vec<Endpoint>,
    pub kubeconfig: Option<PathBuf>,
    pub discovery: Discovery,
    pub dataplane: DataplaneChoice,
    pub ingress_hook: IngressHook,
    pub interface: Option<String>,
    pub dead_after: Duration,
    pub calico: CalicoMode,
    pub floating: FloatingConfig,
    pub health_addr: SocketAddr,
    pub cgroup: Option<PathBuf>,
    pub log_format: LogFormat,
    pub log_level: LogLevel,
    pub dirs: Dirs,
}

impl Default for Config {
    fn default() -> Self {
        Self::merge(Default::default(), Default::default())
    }
}

impl Config {
    pub fn load(flags: Flags, dirs: DirFlags) -> Result<Self> {
        let (file, file_dirs) = flags.config.as_deref().map(file::read).transpose()?.unwrap_or_default();
        let config = Self::merge((flags, dirs), (file, file_dirs));
        config.check()?;
        Ok(config)
    }

    fn merge((flags, dirs): (Flags, DirFlags), (file, file_dirs): (Flags, DirFlags)) -> Self {
        Self {
            given_vips: distinct(flags.vip, file.vip),
            seeds: distinct(flags.backend, file.backend),
            intercept: distinct(flags.intercept, file.intercept),
            kubeconfig: flags.kubeconfig.or(file.kubeconfig),
            discovery: flags.discovery.or(file.discovery).unwrap_or_default(),
            dataplane: flags.dataplane.or(file.dataplane).unwrap_or_default(),
            ingress_hook: flags.ingress_hook.or(file.ingress_hook).unwrap_or_default(),
            interface: flags.interface.or(file.interface),
            dead_after: flags.dead_after.or(file.dead_after).unwrap_or(DEAD_AFTER),
            calico: flags.calico_configmap.or(file.calico_configmap).unwrap_or_default(),
            floating: FloatingConfig::merge(flags.floating, file.floating),
            health_addr: flags.health_addr.or(file.health_addr).unwrap_or(HEALTH_ADDR),
            cgroup: flags.cgroup.or(file.cgroup),
            log_format: flags.log_format.or(file.log_format).unwrap_or_default(),
            log_level: flags.log_level.or(file.log_level).unwrap_or_default(),
            dirs: Dirs::from(DirFlags {
                pin_dir: dirs.pin_dir.or(file_dirs.pin_dir),
                state_dir: dirs.state_dir.or(file_dirs.state_dir),
            }),
        }
    }

    /// The node-local VIPs, then the floating ones.
    pub fn vips(&self) -> Vec<SocketAddr> {
        [self.local_vips(), self.floating.vips.clone()].concat()
    }

    /// The names and addresses by which this node and its clients know the cluster.
    pub fn known_hosts(&self) -> Vec<String> {
        let vips = self.vips().into_iter().map(|vip| vip.ip().to_string());
        let endpoints = self.intercept.iter().filter_map(Endpoint::given);
        self.seeds.iter().chain(endpoints).map(|seed| seed.host.clone()).chain(vips).collect()
    }

    /// Whether clients are meant to use a VIP. Beside `--intercept`, the default ones are only there to be had.
    pub fn expects_clients_on(&self, vip: SocketAddr) -> bool {
        self.intercept.is_empty() || self.given_vips.contains(&vip) || self.floating.vips.contains(&vip)
    }

    pub fn interceptor(&self) -> Interceptor {
        Interceptor::new(self.intercept.iter().map(ToString::to_string).collect(), self.local_vips(), fastrand::u64(..))
    }

    /// The decisions about these VIPs, with nothing yet known about the node.
    pub fn lifecycle(&self) -> vip::Lifecycle {
        let kind = |address| match self.floating.forward {
            _ if !self.floating.vips.contains(&address) => vip::VipKind::NodeLocal,
            Forward::Masquerade => vip::VipKind::FloatingMasquerade,
            Forward::Local => vip::VipKind::FloatingLocal,
        };
        let choice = match self.dataplane {
            DataplaneChoice::Auto => vip::DataplaneChoice::Auto,
            DataplaneChoice::Ebpf => vip::DataplaneChoice::Ebpf,
            DataplaneChoice::Proxy => vip::DataplaneChoice::Proxy,
        };
        let vips: Vec<_> = self.vips().into_iter().map(|address| (address, kind(address))).collect();
        vip::Lifecycle::new(&vips, choice, fastrand::u64(..))
    }

    pub fn local_vips(&self) -> Vec<SocketAddr> {
        if !self.given_vips.is_empty() {
            return self.given_vips.clone();
        }
        let v6 = network::has_ipv6().then_some((Ipv6Addr::LOCALHOST, 6443).into());
        [(Ipv4Addr::LOCALHOST, 6443).into()].into_iter().chain(v6).collect()
    }

    fn check(&self) -> Result<()> {
        let (vips, seeds) = (self.vips(), self.seeds.len());
        ensure!(
            vips.len() <= MAX_VIPS / 2,
            "--vip and --floating-vip name {} addresses: expected at most {}",
            vips.len(),
            MAX_VIPS / 2
        );
        ensure!(seeds <= MAX_BACKENDS, "--backend names {seeds} backends: expected at most {MAX_BACKENDS}");
        let endpoints = self.intercept.len();
        ensure!(
            endpoints <= MAX_ENDPOINTS,
            "--intercept names {endpoints} endpoints: expected at most {MAX_ENDPOINTS}"
        );
        for seed in &self.seeds {
            let is_vip = seed.address().is_some_and(|address| vips.contains(&address));
            ensure!(!is_vip, "invalid value '{seed}' for '--backend': expected an apiserver, but this is a VIP");
        }
        self.floating.check()?;
        for floating in &self.floating.vips {
            let others = self.given_vips.iter().copied().chain(self.seeds.iter().filter_map(Seed::address));
            ensure!(
                others.map(|other| other.ip()).all(|ip| ip != floating.ip()),
                "invalid value '{floating}' for '--floating-vip': expected an address that no --vip or --backend has"
            );
            ensure!(
                self.ingress_hook == IngressHook::Tc || self.floating.forward == Forward::Local,
                "invalid value '{}' for '--ingress-hook': expected tc, which --forward masquerade needs",
                name_of(&self.ingress_hook)
            );
        }
        let health = self.health_addr;
        ensure!(
            !vips.iter().any(|&vip| covers(health, vip)),
            "invalid value '{health}' for '--health-addr': expected an address and port that no VIP uses"
        );
        Ok(())
    }
}

/// A choice as it is written in a flag.
pub fn name_of(choice: &impl ValueEnum) -> String {
    choice.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

/// The first list that is not empty, without its repeats.
fn distinct<T: PartialEq>(first: Vec<T>, second: Vec<T>) -> Vec<T> {
    let mut kept = Vec::new();
    for item in if first.is_empty() { second } else { first } {
        if !kept.contains(&item) {
            kept.push(item);
        }
    }
    kept
}
