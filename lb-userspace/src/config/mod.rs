//! Settings. Each is a flag, a variable and a key in a file, in that order of precedence.

pub mod bgp;
mod file;
mod flags;
mod floating;
mod listing;
mod reload;
pub mod values;

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use lb_common::{MAX_BACKENDS, MAX_ENDPOINTS, MAX_VIPS};
use lb_core::{
    backends::pool::Preference,
    frontends::vip,
    model::{Seed, address::covers},
    node::NodeConfig,
};

use self::values::Prefer;
use crate::sys::network;

pub use values::InterceptTarget;

pub use self::{
    flags::{
        CalicoMode, DataplaneChoice, DirFlags, Discovery, Flags, IngressHook, LogFormat, LogLevel, Pods, Settings,
        Switch,
    },
    floating::{Announce, FloatingConfig, Forward},
};

const DEAD_AFTER: Duration = Duration::from_secs(1);
/// No setting takes more values than this.
const LONGEST_LIST: usize = 256;
pub const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const HEALTH_ADDR: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 6480);

/// The `--config` file, and the settings as they are with only that, and with all but that.
pub struct ConfigFile {
    pub path: PathBuf,
    pub alone: Config,
    pub without: Config,
}

impl Settings {
    pub fn path(&self) -> Option<&Path> {
        self.flags.config.as_deref()
    }

    pub fn file(&self) -> Result<Option<ConfigFile>> {
        let Some(path) = self.flags.config.clone() else { return Ok(None) };
        self.flags.check_lengths()?;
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
    pub intercept: Vec<InterceptTarget>,
    pub pods: Pods,
    pub drain_on_cordon: Switch,
    pub kubeconfig: Option<PathBuf>,
    pub discovery: Discovery,
    pub dataplane: DataplaneChoice,
    pub ingress_hook: IngressHook,
    pub interface: Option<String>,
    pub dead_after: Duration,
    pub prefer: Vec<Prefer>,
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
        flags.check_lengths()?;
        let config = Self::merge((flags, dirs), (file, file_dirs));
        config.check()?;
        Ok(config)
    }

    fn merge((flags, dirs): (Flags, DirFlags), (file, file_dirs): (Flags, DirFlags)) -> Self {
        Self {
            given_vips: distinct(flags.vip, file.vip),
            seeds: distinct(flags.backend, file.backend),
            intercept: distinct(flags.intercept, file.intercept),
            pods: flags.pods.or(file.pods).unwrap_or_default(),
            drain_on_cordon: flags.drain_on_cordon.or(file.drain_on_cordon).unwrap_or_default(),
            kubeconfig: flags.kubeconfig.or(file.kubeconfig),
            discovery: flags.discovery.or(file.discovery).unwrap_or_default(),
            dataplane: flags.dataplane.or(file.dataplane).unwrap_or_default(),
            ingress_hook: flags.ingress_hook.or(file.ingress_hook).unwrap_or_default(),
            interface: flags.interface.or(file.interface),
            dead_after: flags.dead_after.or(file.dead_after).unwrap_or(DEAD_AFTER),
            prefer: distinct(flags.prefer, file.prefer),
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
        let endpoints = self.intercept.iter().filter_map(InterceptTarget::given);
        self.seeds.iter().chain(endpoints).map(|seed| seed.host.clone()).chain(vips).collect()
    }

    /// Whether clients are meant to use a VIP. Beside `--intercept`, the default ones are only there to be had.
    pub fn expects_clients_on(&self, vip: SocketAddr) -> bool {
        self.floating.vips.contains(&vip) || !self.given_vips.is_empty() || self.intercept.is_empty()
    }

    fn local_vip_kind(&self) -> vip::VipKind {
        if !self.given_vips.is_empty() {
            vip::VipKind::NodeLocal
        } else if self.kubeconfig.is_none()
            && has_service_account()
            && self.intercept.iter().all(|it| it.given().is_none())
        {
            // `auto` is the chart's default, and so does not show that no client uses the VIP.
            vip::VipKind::Unnamed
        } else if !self.intercept.is_empty() {
            vip::VipKind::Optional
        } else {
            vip::VipKind::NodeLocal
        }
    }

    /// The settings as a node without credentials takes them.
    pub fn for_node(&self) -> NodeConfig {
        let network = |prefer: &Prefer| if let Prefer::Network(network) = prefer { Some(*network) } else { None };
        NodeConfig {
            local_vips: self.local_vips(),
            local_vip_kind: self.local_vip_kind(),
            floating_vips: self.floating.vips.clone(),
            floating_vip_kind: match self.floating.forward {
                Forward::Auto => vip::VipKind::FloatingAuto,
                Forward::Masquerade => vip::VipKind::FloatingMasquerade,
                Forward::Local => vip::VipKind::FloatingLocal,
            },
            endpoints: self.intercept.iter().map(ToString::to_string).collect(),
            dataplane: match self.dataplane {
                DataplaneChoice::Auto => vip::DataplaneChoice::Auto,
                DataplaneChoice::Ebpf => vip::DataplaneChoice::Ebpf,
                DataplaneChoice::Proxy => vip::DataplaneChoice::Proxy,
            },
            seeds: self.seeds.clone(),
            has_discovery: self.discovery == Discovery::Auto,
            has_credentials: false,
            protects_pods: self.pods == Pods::Auto,
            dead_after: self.dead_after,
            preference: Preference {
                networks: self.prefer.iter().filter_map(network).collect(),
                near: self.prefer.contains(&Prefer::Near),
            },
        }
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
                self.ingress_hook == IngressHook::Tc || self.floating.forward != Forward::Masquerade,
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

/// Whether this process is in a pod that the API knows, as a static pod is not.
pub fn has_service_account() -> bool {
    Path::new(SERVICE_ACCOUNT).join("token").exists()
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
