//! The settings that decisions depend on.

use std::{net::SocketAddr, time::Duration};

use crate::{
    backends::{membership::BackendSource, pool::Preference},
    frontends::{
        endpoint::Interceptor,
        service::{Mode, Obstacle},
        vip::{DataplaneChoice, Lifecycle, VipKind},
    },
    model::Seed,
};

#[derive(Clone, Debug)]
pub struct NodeConfig {
    pub local_vips: Vec<SocketAddr>,
    pub local_vip_kind: VipKind,
    pub floating_vips: Vec<SocketAddr>,
    pub floating_vip_kind: VipKind,
    /// These are the values of `--intercept`.
    pub endpoints: Vec<String>,
    pub dataplane: DataplaneChoice,
    pub seeds: Vec<Seed>,
    pub has_discovery: bool,
    /// There are credentials for the API, or will be.
    pub has_credentials: bool,
    /// This is false with `--pods off`.
    pub protects_pods: bool,
    pub dead_after: Duration,
    pub preference: Preference,
}

impl NodeConfig {
    pub(super) fn vips(&self) -> Vec<SocketAddr> {
        [&self.local_vips[..], &self.floating_vips].concat()
    }

    pub fn backend_source(&self) -> BackendSource {
        match (self.has_discovery, self.has_credentials) {
            (false, _) => BackendSource::Off,
            (true, false) => BackendSource::CacheOnly,
            (true, true) => BackendSource::Api,
        }
    }

    pub fn service_mode(&self) -> Mode {
        match self.backend_source() {
            _ if !self.protects_pods => Mode::Off,
            BackendSource::Off => Mode::Prevented(Obstacle::DiscoveryOff),
            BackendSource::CacheOnly => Mode::Prevented(Obstacle::NoCredentials),
            BackendSource::Api => Mode::Auto,
        }
    }

    /// `lbctl doctor` runs this part and the next by themselves.
    pub fn lifecycle(&self, seed: u64) -> Lifecycle {
        let local = self.local_vips.iter().map(|&vip| (vip, self.local_vip_kind));
        let floating = self.floating_vips.iter().map(|&vip| (vip, self.floating_vip_kind));
        Lifecycle::new(&Vec::from_iter(local.chain(floating)), self.dataplane, seed)
    }

    pub fn interceptor(&self, seed: u64) -> Interceptor {
        Interceptor::new(self.endpoints.clone(), self.local_vips.clone(), self.dead_after, seed)
    }
}
