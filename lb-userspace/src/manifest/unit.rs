//! The systemd unit.

use std::path::Path;

use super::{CAPABILITIES, arguments, parent};
use crate::{
    config::{Announce, Config, ConfigFile},
    sys::raw::TUN_DEVICE,
};

/// One word of a unit file, in which `%` starts a specifier.
fn quoted(word: &str) -> String {
    let escaped = word.replace('%', "%%");
    let is_plain = word.chars().all(|c| c.is_ascii_alphanumeric() || "-_=/.,:[]%".contains(c));
    if is_plain { escaped } else { format!("\"{}\"", escaped.replace('\\', "\\\\").replace('"', "\\\"")) }
}

pub fn render(config: &Config, file: Option<&ConfigFile>, program: &Path) -> String {
    let command =
        |words: &[String]| words.iter().map(|word| quoted(word).replace('$', "$$")).collect::<Vec<_>>().join(" ");
    let start = command(&[vec![program.display().to_string()], arguments::of(config, file)].concat());
    let state = config.dirs.state.display().to_string();
    // In StateDirectory, a colon would ask for a symbolic link.
    let state = match state.strip_prefix("/var/lib/").filter(|name| !name.contains(':')) {
        Some(name) => format!("StateDirectory={}\nStateDirectoryMode=0700", quoted(name)),
        None => format!(
            "ExecStartPre=+mkdir -p {}\nReadWritePaths={}",
            command(std::slice::from_ref(&state)),
            quoted(&format!("-{state}"))
        ),
    };
    let bpffs = quoted(&format!("-{}", parent(&config.dirs.pins).display()));
    let capabilities = CAPABILITIES.map(|name| format!("CAP_{name}")).join(" ");
    let tun = match config.floating.announce {
        Announce::Route => format!("\nBindPaths=-{TUN_DEVICE}\nDeviceAllow={TUN_DEVICE} rw"),
        Announce::L2 | Announce::Bgp => String::new(),
    };
    format!(
        "\
[Unit]
Description=Node-local load balancer for the Kubernetes apiserver
After=network.target
Before=kubelet.service
StartLimitIntervalSec=0

[Service]
Type=notify
ExecStart={start}
ExecReload=kill -HUP $MAINPID
TimeoutStartSec=60s
WatchdogSec=20s
Restart=always
# The agent counts its failures in the runtime directory, and waits longer at each start that follows one.
RestartSec=100ms
RuntimeDirectory=apiserver-lb
RuntimeDirectoryPreserve=restart
RestartPreventExitStatus=2
LimitNOFILE=65536
# Before Linux 5.11, eBPF maps count as locked memory.
LimitMEMLOCK=infinity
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
PrivateDevices=yes{tun}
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
