//! The cgroup hooks that Cilium needs to find empty.
//!
//! Some of its versions detach whatever is on a hook that they do not use, and do not start if that fails, as it does
//! for a link.

use std::path::Path;

use anyhow::Result;
use lb_core::frontends::vip::CiliumNeeds;

use super::{cgroup::Cgroup, own::OwnObjects};
use crate::sys::{
    bpf::{self, AttachType},
    link,
};

pub const INTERFACE: &str = "cilium_host";

const HOOKS: [AttachType; 4] = [
    AttachType::BPF_CGROUP_INET4_CONNECT,
    AttachType::BPF_CGROUP_INET6_CONNECT,
    AttachType::BPF_CGROUP_INET4_GETPEERNAME,
    AttachType::BPF_CGROUP_INET6_GETPEERNAME,
];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Cilium {
    #[default]
    Absent,
    /// It uses none of the hooks.
    WithoutSocketBalancer,
    WithSocketBalancer {
        unused: Vec<AttachType>,
    },
}

impl Cilium {
    /// A hook is taken to be unused when no program but ours is on it.
    pub fn find(cgroup: Option<&Path>, own: &OwnObjects) -> Result<Self> {
        if !link::exists(INTERFACE)? {
            return Ok(Self::Absent);
        }
        let (cgroup, mut unused) = (Cgroup::open(cgroup)?, Vec::new());
        for hook in HOOKS {
            let attached = bpf::attached(cgroup.fd(), hook)?;
            let ours = &own.lock().cgroup_programs;
            unused.extend(attached.ids.iter().all(|id| ours.contains(id)).then_some(hook));
        }
        Ok(if unused.contains(&HOOKS[0]) { Self::WithoutSocketBalancer } else { Self::WithSocketBalancer { unused } })
    }

    pub fn needs(&self) -> CiliumNeeds {
        let [_, ipv6_connect, peer_names @ ..] = HOOKS.map(|hook| self.unused_hooks().contains(&hook));
        match self {
            Self::Absent => CiliumNeeds::Nothing,
            Self::WithoutSocketBalancer => CiliumNeeds::EveryHook,
            Self::WithSocketBalancer { .. } => CiliumNeeds::SomeHooks { ipv6_connect, peer_names },
        }
    }

    /// The hooks to stay off while the others are shared with it.
    pub fn unused_hooks(&self) -> &[AttachType] {
        if let Self::WithSocketBalancer { unused } = self { unused } else { &[] }
    }
}
