//! When each VIP's path is put to a self-test, and what follows from the result.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};

use anyhow::anyhow;

use super::{
    Dataplanes, Signal, Surroundings,
    failure::{Failure, Step},
    selftest::{self, Verdict},
    vip::{Proof, Vip},
};
use crate::{
    pool::{Entry, State},
    report::Dataplane,
    sys::diag,
};

pub struct SelfTest {
    vip: usize,
    dataplane: Dataplane,
    target: SocketAddr,
    verdict: Verdict,
}

impl Dataplanes {
    /// Lets self-tests that failed run again.
    pub fn retry(&mut self) {
        self.vips
            .iter_mut()
            .filter(|vip| matches!(vip.proof, Proof::Failed(_)))
            .for_each(|vip| vip.proof = Proof::Wanted);
        while self.tests.try_join_next().is_some() {}
    }

    fn ready_for(vip: &Vip, plan: &[Entry]) -> Vec<SocketAddr> {
        let usable = plan.iter().filter(|entry| entry.works() && vip.can_use(vip.dataplane, entry.address));
        let best = usable.clone().map(|entry| entry.tier).min();
        usable
            .filter(|entry| Some(entry.tier) == best && entry.state != State::Suspect)
            .map(|entry| entry.address)
            .collect()
    }

    pub(super) fn plan_tests(&mut self, plan: &[Entry]) -> Vec<usize> {
        let mut started = Vec::new();
        for (index, vip) in self.vips.iter_mut().enumerate() {
            if vip.proof == Proof::Wanted && vip.obstacle.is_none() && !Self::ready_for(vip, plan).is_empty() {
                let spare = || TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|listener| listener.local_addr());
                // The floating VIP is on another node most of the time.
                let is_elsewhere = vip.floating.is_some() && vip.dataplane == Dataplane::Proxy;
                let target = match (is_elsewhere, vip.yielded || vip.shadowed) {
                    (true, _) => spare(),
                    (_, true) => spare().map(|spare| SocketAddr::new(vip.address.ip(), spare.port())),
                    _ => Ok(vip.address),
                };
                vip.proof = target.map_or(Proof::Failed(None), Proof::Running);
                started.push(index);
            }
        }
        started
    }

    /// The task first runs after [`Dataplanes::apply`] has returned, and so after any spare port is in place.
    pub(super) fn start_test(&mut self, index: usize, plan: &[Entry]) {
        let vip = &self.vips[index];
        let Proof::Running(target) = vip.proof else { return };
        let (dataplane, backends, signals) = (vip.dataplane, Self::ready_for(vip, plan), self.signals.clone());
        self.tests.spawn(async move {
            let verdict = selftest::run(target, backends).await;
            signals(Signal::Tested(SelfTest { vip: index, dataplane, target, verdict }));
        });
    }

    /// Takes a self-test's result. [`Dataplanes::apply`] must follow.
    pub fn conclude(&mut self, test: SelfTest, around: &Surroundings) -> Result<(), Failure> {
        let vip = &self.vips[test.vip];
        if vip.dataplane != test.dataplane || vip.proof != Proof::Running(test.target) {
            return Ok(());
        }
        let is_taken = test.dataplane == Dataplane::Socket
            && around.listeners.iter().any(|&bound| diag::covers(bound, test.target));
        let error = match test.verdict {
            Verdict::Connected { client, chain, .. } if self.carries(client, test.target) => {
                let vip = &mut self.vips[test.vip];
                vip.proof = Proof::Passed;
                vip.unnamed = chain.name_for(vip.address.ip()).is_empty();
                self.slots.iter_mut().filter(|slot| slot.kind == test.dataplane).for_each(|slot| slot.proven = true);
                return Ok(());
            }
            // A full table does not record the connection.
            Verdict::Connected { .. } | Verdict::Broken(_) if self.is_crowded() => return self.postpone(test.vip),
            Verdict::Connected { .. } if !is_taken => anyhow!("something else answered on {}", test.target),
            Verdict::Broken(error) if !is_taken => anyhow!(error).context(format!("cannot connect to {}", test.target)),
            _ => return self.postpone(test.vip),
        };
        self.vips[test.vip].proof = Proof::Failed(Some(format!("{error:#}")));
        // What an earlier agent left has connections at stake, so one failure is not enough to remove it.
        let again = std::mem::replace(&mut self.vips[test.vip].failed_before, true);
        if self.slots.iter().any(|slot| slot.kind == test.dataplane && !slot.proven && (again || !slot.adopted)) {
            let remedy = match test.dataplane {
                Dataplane::Socket => "--cgroup must name the host's root cgroup, which holds this process too",
                _ => "look for a firewall rule, a routing rule or another program that takes the VIP's packets",
            };
            self.fail(&[test.vip], Failure::new(Step::SelfTest, &error).with_remedy(remedy))?;
        }
        Ok(())
    }

    fn postpone(&mut self, vip: usize) -> Result<(), Failure> {
        self.vips[vip].proof = Proof::Failed(None);
        Ok(())
    }

    fn carries(&self, client: SocketAddr, vip: SocketAddr) -> bool {
        // A loopback IPv6 client of an IPv4 backend has a v4-mapped address.
        let client = SocketAddr::new(client.ip().to_canonical(), client.port());
        self.flows().is_ok_and(|flows| flows.iter().any(|flow| flow.client == client && flow.vip == Some(vip)))
    }
}
