//! Attaching the packet dataplane's programs to the node's interfaces.

use std::{collections::BTreeSet, io};

use anyhow::{Context, Result};
use aya::{
    programs::ProgramType,
    sys::{BpfHelper, is_helper_supported},
};
use aya_obj::generated::{BPF_F_BEFORE, XDP_FLAGS_DRV_MODE, XDP_FLAGS_SKB_MODE};
use lb_core::frontends::interfaces::{Framing, Sides};
use tracing::warn;

use super::{paths::Paths, survey::Survey};
use crate::{
    config::IngressHook,
    dataplane::ebpf::{
        links::{self, Links, Target},
        load::Programs,
    },
    sys::{
        bpf::AttachType,
        filter::Filter,
        network::{self, Interface},
    },
};

/// These are for egress and for ingress.
pub const BARE_PROGRAMS: [&str; 2] = ["lb_egress_l3", "lb_ingress_l3"];

/// Frames of several buffers came with Linux 5.18, and so did the helper that gives their length.
pub fn xdp_program() -> &'static str {
    match is_helper_supported(ProgramType::Xdp, BpfHelper::BPF_FUNC_xdp_get_buff_len) {
        Ok(false) => "lb_xdp_linear",
        Ok(true) | Err(_) => "lb_xdp",
    }
}

pub struct Hooks {
    ingress_hook: IngressHook,
    ingress_program: &'static str,
    /// These classic filters run this agent's programs.
    filters: BTreeSet<Filter>,
    /// An earlier agent left these.
    inherited: BTreeSet<Filter>,
    /// These hooks could not be had, and the log has said so.
    refused: BTreeSet<Filter>,
}

impl Hooks {
    pub fn new(ingress_hook: IngressHook, ingress_program: &'static str) -> io::Result<Self> {
        let (filters, refused) = Default::default();
        Ok(Self { ingress_hook, ingress_program, filters, inherited: classic_filters()?, refused })
    }

    /// Afterwards no other programs of ours are attached. Returns true if an interface that is in use lacked a hook.
    pub fn apply(
        &mut self,
        paths: &Paths,
        survey: &Survey,
        programs: &mut Programs,
        links: &mut Links,
    ) -> Result<bool> {
        let wanted = self.wanted(paths, survey, links);
        let (mut changed, mut names, mut filters) = (false, Vec::new(), BTreeSet::new());
        // Egress goes first. During a migration it is what drops the RST that answers a reply with no flow yet.
        for ingress in [false, true] {
            for &(interface, _) in wanted.iter().filter(|(_, sides)| ingress || *sides == Sides::Both) {
                if ingress && self.uses_xdp(interface, paths, links) {
                    changed |= self.attach_xdp(interface, programs, links)?;
                    names.push(links::xdp_name(interface.index, self.ingress_hook == IngressHook::XdpGeneric));
                    continue;
                }
                let filter = Filter { ifindex: interface.index, ingress };
                let attached = self.attach_tc(filter, interface.framing, programs, links);
                let is_in_use = paths.interfaces.contains_key(&interface.index);
                match attached.with_context(|| format!("cannot attach to tc on {}", interface.name)) {
                    Ok(is_new) => changed |= is_new && is_in_use,
                    Err(error) if is_in_use => return Err(error),
                    Err(error) => {
                        // An interface that has gone since the survey is no news.
                        if network::interface(interface.index).is_ok() && self.refused.insert(filter) {
                            warn!("{error:#}; a VIP's connections cannot use that interface");
                        }
                        continue;
                    }
                }
                names.push(links::tc_name(filter));
                filters.insert(filter);
            }
        }
        links.retain(&names)?;
        let kept: BTreeSet<_> = self.filters.intersection(&filters).copied().collect();
        for filter in self.filters.union(&self.inherited).filter(|filter| !kept.contains(filter) && filter.exists()) {
            filter.remove()?;
        }
        (self.filters, self.inherited) = (kept, BTreeSet::new());
        Ok(changed)
    }

    fn wanted<'a>(&self, paths: &'a Paths, survey: &'a Survey, links: &Links) -> Vec<(&'a Interface, Sides)> {
        let by_rules = survey.exits.iter().filter(|_| paths.only.is_none());
        let in_use = paths.interfaces.keys().chain(by_rules).copied().chain(paths.only).collect();
        let filtered = self.filters.union(&self.inherited).map(|filter| filter.ifindex);
        let hooked = links.names().iter().filter_map(|name| links::ifindex_in(name)).chain(filtered).collect();
        let others = survey.node.hooks(&in_use, &hooked, paths.only.is_some()).into_iter();
        let others = others.filter(|(index, _)| !paths.interfaces.contains_key(index));
        let others = others.filter_map(|(index, sides)| Some((survey.node.interfaces.get(&index)?, sides)));
        paths.interfaces.values().map(|interface| (interface, Sides::Both)).chain(others).collect()
    }

    /// XDP cannot hand a reply to another interface, so it serves only where every VIP's route leads.
    fn uses_xdp(&self, interface: &Interface, paths: &Paths, links: &Links) -> bool {
        let has_it =
            || links.names().contains(&links::xdp_name(interface.index, self.ingress_hook == IngressHook::XdpGeneric));
        self.ingress_hook != IngressHook::Tc
            && interface.framing == Framing::Ethernet
            && paths.routes.iter().all(|route| route.ifindex == interface.index)
            && (!paths.routes.is_empty() || has_it())
    }

    fn attach_tc(
        &mut self,
        filter: Filter,
        framing: Framing,
        programs: &mut Programs,
        links: &mut Links,
    ) -> Result<bool> {
        let names = if framing == Framing::Bare { BARE_PROGRAMS } else { ["lb_egress", self.ingress_program] };
        programs.load(&names)?;
        let program = programs.fd(names[usize::from(filter.ingress)])?;
        let hook = if filter.ingress { AttachType::BPF_TCX_INGRESS } else { AttachType::BPF_TCX_EGRESS };
        if !self.filters.contains(&filter) {
            // Ours goes first: a CNI's program may end the chain, and should see replies as its clients know them.
            let target = Target { handle: filter.ifindex, id: filter.ifindex.into(), hook, flags: BPF_F_BEFORE };
            match links.ensure(&links::tc_name(filter), program, target) {
                // There is no tcx before Linux 6.6.
                Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {}
                result => return Ok(result?),
            }
        }
        let existed = filter.exists();
        if !existed || !self.filters.contains(&filter) {
            filter.add(program)?;
            self.filters.insert(filter);
        }
        Ok(!existed)
    }

    fn attach_xdp(&mut self, interface: &Interface, programs: &mut Programs, links: &mut Links) -> Result<bool> {
        let (index, is_generic) = (interface.index, self.ingress_hook == IngressHook::XdpGeneric);
        let other_mode = links::xdp_name(index, !is_generic);
        if links.names().contains(&other_mode) {
            // The two modes exclude each other, so tc takes the replies in between.
            self.attach_tc(Filter { ifindex: index, ingress: true }, Framing::Ethernet, programs, links)?;
            links.remove(&other_mode)?;
        }
        let flags = if is_generic { XDP_FLAGS_SKB_MODE } else { XDP_FLAGS_DRV_MODE };
        let target = Target { handle: index, id: index.into(), hook: AttachType::BPF_XDP, flags };
        let attached = links.ensure(&links::xdp_name(index, is_generic), programs.fd(xdp_program())?, target);
        attached.with_context(|| format!("cannot attach to XDP on {}", interface.name))
    }
}

/// Ours, on every interface.
fn classic_filters() -> io::Result<BTreeSet<Filter>> {
    let both = |interface: Interface| [true, false].map(|ingress| Filter { ifindex: interface.index, ingress });
    Ok(network::interfaces()?.into_iter().flat_map(both).filter(|filter| filter.exists()).collect())
}

/// Removes our classic filters, and returns how many went.
pub fn remove_filters() -> io::Result<usize> {
    classic_filters()?.into_iter().map(|filter| filter.remove().map(usize::from)).sum()
}
