//! Agents on the control-plane hosts that share a floating VIP.

use std::net::SocketAddr;

use anyhow::{Result, bail};

use crate::{Agent, Host, Lab, eventually};

pub struct Floaters<'a> {
    pub agents: Vec<Agent<'a>>,
    pub vip: SocketAddr,
}

impl<'a> Floaters<'a> {
    /// Starts an agent on each host, with the hosts as its seeds, and waits for nothing. It masquerades, unless
    /// `adjust` gives another `--forward`.
    pub fn launch(
        lab: &'a Lab,
        hosts: &[Host],
        vip: SocketAddr,
        adjust: impl Fn(Agent<'a>) -> Result<Agent<'a>>,
    ) -> Result<Self> {
        let seeds: Vec<_> = hosts.iter().map(if vip.is_ipv4() { Host::address } else { Host::address6 }).collect();
        let launch = |host| {
            // The loopback VIP has the backends' family, so that one dataplane serves everything.
            let local = if vip.is_ipv4() { crate::LOOPBACK_VIP } else { crate::LOOPBACK_VIP6 };
            let agent = lab.agent(host, &[local], &seeds)?.flag("--calico-configmap=never").flag("--discovery=off");
            let mut agent = adjust(agent.flag(&format!("--floating-vip={vip}")).flag("--forward=masquerade"))?;
            agent.launch().map(|()| agent)
        };
        Ok(Self { agents: hosts.iter().map(launch).collect::<Result<_>>()?, vip })
    }

    /// The same with backends of both families. `flags` name the floating VIP, and the first of its addresses is `vip`.
    pub fn launch_pair(lab: &'a Lab, hosts: &[Host], vip: SocketAddr, flags: &[String]) -> Result<Self> {
        Self::launch(lab, hosts, vip, |mut agent| {
            let others = hosts.iter().map(if vip.is_ipv4() { Host::address6 } else { Host::address });
            agent.flags.extend(others.map(|seed| format!("--backend={seed}")).chain(flags.iter().cloned()));
            Ok(agent)
        })
    }

    /// Which of the running agents hold the address.
    pub fn holders(&self) -> Result<Vec<usize>> {
        let mut holders = Vec::new();
        for (index, agent) in self.agents.iter().enumerate().filter(|(_, agent)| agent.process.is_some()) {
            holders.extend((agent.metric("floating_vip_held")? >= 1.0).then_some(index));
        }
        Ok(holders)
    }

    /// Waits until there is exactly one holder.
    pub fn holder(&self) -> Result<usize> {
        eventually("one holder", || match self.holders()?[..] {
            [holder] => Ok(holder),
            ref others => bail!("they are {others:?}"),
        })
    }

    /// Waits until every agent is ready, finds every backend ready and knows of a holder, and gives the holder.
    pub fn settle(&mut self) -> Result<usize> {
        self.wait_ready()?;
        // One that knows of none may be claiming the address just now, and may win.
        for agent in &self.agents {
            eventually("a holder to be known", || {
                let floating = &agent.json("status")?["floating"];
                crate::require!(floating["holder"].is_string() || floating["problem"].is_string(), "it has {floating}")
            })?;
        }
        self.holder()
    }

    pub fn wait_ready(&mut self) -> Result<()> {
        for agent in &mut self.agents {
            agent.wait_ready()?;
            agent.wait_all_ready(&agent.backends()?.into_keys().collect::<Vec<_>>())?;
        }
        Ok(())
    }

    /// Stops the agents, and takes what they leave off their hosts.
    pub fn remove(self) -> Result<()> {
        self.agents.into_iter().try_for_each(|mut agent| {
            agent.process.take();
            agent.lbctl("cleanup").map(drop)
        })
    }
}
