//! nginx and haproxy, with the settings that kubespray gives them.

use std::{fmt, fs, net::SocketAddr};

use anyhow::Result;

use crate::{Host, LOOPBACK_VIP, Lab, Process, eventually};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Incumbent {
    Nginx,
    Haproxy,
}

impl fmt::Display for Incumbent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl Incumbent {
    pub const ALL: [Self; 2] = [Self::Nginx, Self::Haproxy];

    pub fn start(self, lab: &Lab, host: &Host, backends: &[SocketAddr]) -> Result<Process> {
        self.start_on(LOOPBACK_VIP, lab, host, backends)
    }

    /// On an address of the LAN, it is a cluster's external balancer, which can afford to check every second.
    pub fn start_on(self, address: SocketAddr, lab: &Lab, host: &Host, backends: &[SocketAddr]) -> Result<Process> {
        let name = format!("{self}-{}", host.name);
        let (file, dir) = (lab.dir.join(format!("{name}.conf")), lab.dir.display());
        let mut command = host.command(self.to_string());
        let config = match self {
            Self::Nginx => {
                command.args(["-e", "stderr", "-c"]).arg(&file);
                let servers: String = backends.iter().map(|backend| format!("server {backend}; ")).collect();
                let module = ["/usr/lib/nginx/modules", "/usr/lib64/nginx/modules"]
                    .map(|dir| format!("{dir}/ngx_stream_module.so"));
                let module: String = module
                    .iter()
                    .filter(|path| fs::exists(path).unwrap_or(false))
                    .take(1)
                    .map(|path| format!("load_module {path};"))
                    .collect();
                format!(
                    "{module} daemon off; pid {dir}/{name}.pid; worker_processes 2;
                     events {{ multi_accept on; use epoll; worker_connections 16384; }}
                     stream {{
                        upstream apiservers {{ least_conn; {servers} }}
                        server {{ listen {address}; proxy_pass apiservers; proxy_timeout 10m; proxy_connect_timeout 1s; }}
                     }}"
                )
            }
            Self::Haproxy => {
                command.args(["-db", "-f"]).arg(&file);
                let interval = if address.ip().is_loopback() { "15s" } else { "1s" };
                let server = |(index, backend)| format!("  server s{index} {backend} check check-ssl verify none\n");
                format!(
                    "global\n  maxconn 4000\ndefaults\n  mode tcp\n  option redispatch\n  retries 5\n  timeout connect 30s\n  \
                     timeout client 15m\n  timeout server 15m\nlisten apiservers\n  bind {address}\n  balance leastconn\n  \
                     option httpchk GET /healthz\n  http-check expect status 200\n  \
                     default-server inter {interval} downinter {interval} rise 2 fall 2 slowstart 60s maxconn 1000 maxqueue 256 weight 100\n{}",
                    backends.iter().enumerate().map(server).collect::<String>()
                )
            }
        };
        fs::write(&file, config)?;
        let process = lab.spawn(&name, &mut command)?;
        eventually(&format!("{self} to listen"), || {
            crate::require!(!host.sh(&format!("ss -Hltn src {address}"))?.is_empty(), "{}", process.log())
        })?;
        Ok(process)
    }
}
