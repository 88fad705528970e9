//! `apiserver-lb manifest`: a static pod or a systemd unit for a configuration.

mod arguments;
mod static_pod;
mod unit;

use std::path::{Path, absolute};

use anyhow::{Result, bail, ensure};
use clap::{Args, ValueEnum};

use crate::{
    config::{Config, ConfigFile},
    preflight,
    text::printable,
};

pub const EXAMPLES: &str = "\
Examples:
  apiserver-lb manifest static-pod --backend 192.0.2.11,192.0.2.12,192.0.2.13 \\
      --kubeconfig /etc/kubernetes/kubelet.conf > /etc/kubernetes/manifests/apiserver-lb.yaml

  apiserver-lb manifest systemd --config /etc/apiserver-lb.yaml > /etc/systemd/system/apiserver-lb.service";

/// The proxy needs NET_BIND_SERVICE for a VIP on a port below 1024, as does such a health port.
const CAPABILITIES: [&str; 5] = ["BPF", "NET_ADMIN", "NET_BIND_SERVICE", "NET_RAW", "PERFMON"];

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
    pub async fn render(&self, config: &Config, mut file: Option<ConfigFile>) -> Result<String> {
        // Neither form has a service account.
        if let Some(refusal) = preflight::refusals(config, false).await.first() {
            bail!("{refusal}");
        }
        let mut config = config.clone();
        let Config { kubeconfig, cgroup, dirs, floating, .. } = &mut config;
        let passwords = floating.bgp_peers.iter_mut().filter_map(|peer| peer.password_file.as_mut());
        let paths = kubeconfig.iter_mut().chain(cgroup).chain(passwords).chain([&mut dirs.pins, &mut dirs.state]);
        for path in paths.chain(file.iter_mut().map(|file| &mut file.path)) {
            *path = absolute(&path)?;
            check_path(path)?;
        }
        match self.kind {
            Kind::StaticPod => {
                static_pod::check_password_files(&config)?;
                static_pod::warning(&config).iter().for_each(|warning| eprintln!("warning: {warning}"));
                Ok(serde_saphyr::to_string(&static_pod::render(&config, &self.image))?)
            }
            Kind::Systemd => {
                let program = std::env::current_exe()?;
                check_path(&program)?;
                Ok(unit::render(&config, file.as_ref(), &program))
            }
        }
    }
}

/// Several of a unit's settings have no way to escape a control character.
fn check_path(path: &Path) -> Result<()> {
    let is_text = path.to_str().is_some_and(|text| printable(text) == text);
    ensure!(
        is_text,
        "invalid value '{}': expected a path in UTF-8, without control characters",
        printable(&path.to_string_lossy())
    );
    Ok(())
}

fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use serde_json::Value;

    use super::*;
    use crate::config::Settings;

    fn settings<'a>(words: impl IntoIterator<Item = &'a str>) -> Settings {
        #[derive(Parser)]
        struct Run {
            #[command(flatten)]
            settings: Settings,
        }
        Run::parse_from(words).settings
    }

    fn parsed<'a>(words: impl IntoIterator<Item = &'a str>) -> Config {
        let settings = settings(words);
        Config::load(settings.flags, settings.dirs).unwrap()
    }

    #[test]
    fn every_setting_survives_the_trip_through_a_manifest() {
        let all = "run --vip 127.0.0.1:443,[::1]:443 --backend cp1,[2001:db8::12]:1 --kubeconfig /k/c --discovery off \
            --dataplane ebpf --ingress-hook xdp --interface bond0 --dead-after 1500ms --calico-configmap never \
            --floating-vip 192.0.2.250:6443 --forward local --health-addr 0.0.0.0:1 --log-format json --cgroup /c \
            --log-level debug --pin-dir /b/p --state-dir /s --intercept auto,api:443 --pods off";
        let bgp = "run --floating-vip 192.0.2.250:6443,[2001:db8::250]:6443 --announce bgp --bgp-asn 1.2 \
            --bgp-router-id 0.0.0.7 --bgp-peer 192.0.2.1,asn=1,password-file=/p --bgp-peer 2001:db8::1,asn=2,multihop";
        let route = "run --floating-vip 192.0.2.250:6443 --announce route --route-table 7";
        for config in [all, bgp, route, "run --backend cp1"].map(|words| parsed(words.split_whitespace())) {
            assert_eq!(parsed(arguments::of(&config, None).iter().map(String::as_str)), config);
            let pod = static_pod::render(&config, "image");
            assert_eq!(serde_saphyr::from_str::<Value>(&serde_saphyr::to_string(&pod).unwrap()).unwrap(), pod);
        }
    }

    #[test]
    fn a_unit_names_its_file_and_only_the_flags_that_win_over_it() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "backend: cp1\ndataplane: proxy\nlog-level: debug\ndead-after: 2s").unwrap();
        let config = format!("--config={}", file.path().display());
        let words = ["run", &config, "--dataplane=auto", "--dead-after=2000ms"];
        assert_eq!(arguments::of(&parsed(words), settings(words).file().unwrap().as_ref()), words);
    }

    #[test]
    fn a_pod_is_given_no_shared_directory_for_the_sake_of_a_password() {
        for (path, is_allowed) in [("/etc/apiserver-lb/p", true), ("/etc/p", false), ("/etc/kubernetes/p", false)] {
            let words = format!(
                "run --floating-vip 192.0.2.9:1 --announce bgp --bgp-asn 1 --bgp-peer ::2,asn=2,password-file={path}"
            );
            assert_eq!(static_pod::check_password_files(&parsed(words.split(' '))).is_ok(), is_allowed, "{path}");
        }
    }

    #[test]
    fn a_path_with_special_characters_stays_one_word_of_a_unit() {
        let unit = unit::render(&parsed(["run", "--kubeconfig", "/a b/\"100%\"$HOME"]), None, Path::new("/bin/lb"));
        assert!(unit.contains("\nExecStart=/bin/lb run \"--kubeconfig=/a b/\\\"100%%\\\"$$HOME\"\n"), "{unit}");
    }

    #[test]
    fn a_path_with_a_control_character_is_refused() {
        for path in ["/a\rExecStart=/b", "/a\u{1b}[2J", "/a\nb"] {
            let error = check_path(Path::new(path)).unwrap_err().to_string();
            assert!(error.contains("without control characters") && !error.contains(char::is_control), "{error}");
        }
    }

    #[test]
    fn kubelet_expands_nothing_in_a_pods_arguments() {
        let pod = static_pod::render(&parsed(["run", "--kubeconfig", "/a$$b/$(HOME)"]), "image");
        assert_eq!(pod["spec"]["containers"][0]["args"][1], "--kubeconfig=/a$$$$b/$$(HOME)");
    }

    #[test]
    fn a_pod_can_write_only_to_our_own_directories() {
        let pod = static_pod::render(&parsed("run --floating-vip 192.0.2.9:1 --announce route".split(' ')), "image");
        let mounts = pod["spec"]["containers"][0]["volumeMounts"].as_array().unwrap().iter();
        let volumes = pod["spec"]["volumes"].as_array().unwrap().iter().zip(mounts);
        let writable =
            volumes.filter(|(_, mount)| mount["readOnly"] == false).map(|(volume, _)| &volume["hostPath"]["path"]);
        assert_eq!(Vec::from_iter(writable), ["/sys/fs/bpf/apiserver-lb", "/var/lib/apiserver-lb"]);
    }

    #[test]
    fn a_pod_sees_kubelets_kubeconfig_and_what_that_names_but_not_their_directory() {
        let dir = tempfile::tempdir().unwrap();
        let seen = |name: &str| {
            let config = parsed(["run", "--kubeconfig", dir.path().join(name).to_str().unwrap()]);
            let pod = static_pod::render(&config, "image");
            let paths =
                pod["spec"]["volumes"].as_array().unwrap().iter().map(|volume| volume["hostPath"]["path"].as_str());
            paths.filter_map(|path| Some(path?.strip_prefix(dir.path().to_str()?)?.to_owned())).collect::<Vec<_>>()
        };
        assert_eq!(seen("kubelet.conf"), ["/kubelet.conf"]);
        let named = "clusters: [{name: c, cluster: {certificate-authority: pki/ca.crt}}]
users: [{name: u, user: {client-certificate: /var/lib/kubelet/pki/current.pem, client-key: missing.key}}]";
        std::fs::write(dir.path().join("kubelet.conf"), named).unwrap();
        std::fs::create_dir(dir.path().join("pki")).unwrap();
        std::fs::write(dir.path().join("pki/ca.crt"), "").unwrap();
        assert_eq!(seen("kubelet.conf"), ["/kubelet.conf", "/pki/ca.crt"]);
        assert_eq!(seen("another.conf"), [""]);
        std::fs::write(dir.path().join("pki/ca.key"), "").unwrap();
        let warns =
            |name| static_pod::warning(&parsed(["run", "--kubeconfig", dir.path().join(name).to_str().unwrap()]));
        assert_eq!(["kubelet.conf", "admin.conf"].map(|name| warns(name).is_some()), [false, true]);
    }
}
