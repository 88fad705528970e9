//! Agents, one other machine and a client on a LAN whose links and fabric can be unwell.

use std::time::Duration;

use lb_core::model::Time;

use crate::election::{Action, Election, Eligibility, Event, Mac};

const STEP: Duration = Duration::from_millis(5);
const ROUTER: Mac = [0xfd; 6];
pub const STRANGER: Mac = [0xfe; 6];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trouble {
    None,
    /// These are the shares of its frames that are lost on their way out, and on their way in.
    Loss(f64, f64),
    NoCarrier,
    /// Its agent does not run for now, while frames queue up for it and its kernel goes on answering.
    Stalled,
    Dead,
}

impl Trouble {
    pub const CUT_OFF: Self = Self::Loss(1.0, 1.0);

    pub fn any(rng: &mut fastrand::Rng) -> Self {
        let (some, other) = (rng.f64(), rng.f64());
        let losses = [(1.0, 1.0), (1.0, 0.0), (0.0, 1.0), (some, some), (some, other), (0.6, 0.6)];
        let all = losses.map(|(out, into)| Self::Loss(out, into)).into_iter().chain([Self::NoCarrier, Self::Stalled]);
        rng.choice(all.collect::<Vec<_>>()).unwrap_or(Self::Dead)
    }
}

/// What the switches do with questions about the address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fabric {
    Floods,
    /// It answers them itself, with whoever announced last, and passes none on. It also passes on no announcement.
    Answers,
}

pub struct Node {
    pub election: Election,
    pub trouble: Trouble,
    /// Nodes hear each other only within one side of a partition. The router and the client are on side zero.
    pub side: u8,
    pub reads_lease: bool,
    /// It has a firewall that drops TCP pings.
    pub ignores_tcp_pings: bool,
    pub inbox: Vec<Event>,
}

pub struct Lan {
    pub nodes: Vec<Node>,
    pub fabric: Fabric,
    pub has_router: bool,
    pub lease: Option<usize>,
    /// A machine that answers for the address whatever happens, and never a TCP ping.
    pub has_stranger: bool,
    /// Every node answers for the address. Unless [`Lan::let_kernels_answer`] set this, no agent knows.
    pub kernels_answer: bool,
    pub now: Time,
    /// How often a node began to answer for the address.
    pub claims: u32,
    /// Where the client sends its packets, and how often that has changed.
    pub client_uses: Option<usize>,
    pub client_moves: u32,
    pub rng: fastrand::Rng,
}

fn mac(index: usize) -> Mac {
    [2, 0, 0, 0, 0, index as u8]
}

impl Lan {
    pub fn new(count: usize, seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let node = |index| Node {
            election: Election::new(mac(index), Time::ZERO, rng.u64(..)),
            trouble: Trouble::None,
            side: 0,
            reads_lease: true,
            ignores_tcp_pings: false,
            inbox: vec![Event::Eligibility(Eligibility::Eligible)],
        };
        Self {
            nodes: (0..count).map(node).collect(),
            fabric: Fabric::Floods,
            has_router: true,
            lease: None,
            has_stranger: false,
            kernels_answer: false,
            now: Time::ZERO,
            claims: 0,
            client_uses: None,
            client_moves: 0,
            rng,
        }
    }

    /// Lets a holder be chosen, and gives it.
    pub fn settle(&mut self) -> usize {
        self.run(5000);
        (self.claims, self.client_moves) = (0, 0);
        self.holder()
    }

    pub fn holders(&self) -> Vec<usize> {
        let is_up = |node: &Node| !matches!(node.trouble, Trouble::Dead | Trouble::Stalled);
        (0..self.nodes.len()).filter(|&index| is_up(&self.nodes[index]) && self.nodes[index].election.holds()).collect()
    }

    #[track_caller]
    pub fn holder(&self) -> usize {
        assert_eq!(self.holders().len(), 1, "at {:?}", self.now);
        self.holders()[0]
    }

    pub fn tell(&mut self, index: usize, event: Event) {
        self.nodes[index].inbox.push(event);
    }

    /// Puts the address on every node, whose kernel then answers for it.
    pub fn let_kernels_answer(&mut self) {
        self.kernels_answer = true;
        self.nodes.iter_mut().for_each(|node| node.inbox.push(Event::KernelsAnswer(true)));
    }

    pub fn run(&mut self, millis: u64) {
        let end = self.now + Duration::from_millis(millis);
        while self.now < end {
            self.now += STEP;
            // Everything takes a step to arrive, so that claims can cross.
            let take = |node: &mut Node| (node.trouble != Trouble::Stalled).then(|| std::mem::take(&mut node.inbox));
            let inboxes: Vec<_> = self.nodes.iter_mut().map(take).collect();
            for (index, inbox) in inboxes.into_iter().enumerate() {
                let Node { election, trouble, .. } = &mut self.nodes[index];
                let Some(inbox) = inbox.filter(|_| *trouble != Trouble::Dead) else { continue };
                if inbox.is_empty() && election.deadline() > self.now {
                    continue;
                }
                let was_standby = !election.answers() && !election.is_checking();
                inbox.into_iter().for_each(|event| election.handle_event(event, self.now));
                let actions = election.poll(self.now);
                assert!(election.deadline() > self.now);
                self.claims += u32::from(was_standby && election.answers());
                actions.into_iter().for_each(|action| self.perform(index, action));
            }
        }
    }

    fn sends(&mut self, index: usize) -> bool {
        match self.nodes[index].trouble {
            Trouble::Loss(out, _) => self.rng.f64() >= out,
            trouble => !matches!(trouble, Trouble::NoCarrier | Trouble::Dead),
        }
    }

    fn receives(&mut self, index: usize, from_side: u8) -> bool {
        self.nodes[index].side == from_side
            && match self.nodes[index].trouble {
                Trouble::Loss(_, into) => self.rng.f64() >= into,
                trouble => !matches!(trouble, Trouble::NoCarrier | Trouble::Dead),
            }
    }

    fn deliver(&mut self, to: usize, from_side: u8, event: Event) -> bool {
        let arrives = self.receives(to, from_side);
        self.nodes[to].inbox.extend(arrives.then_some(event));
        arrives
    }

    fn perform(&mut self, from: usize, action: Action) {
        let (side, others) = (self.nodes[from].side, Vec::from_iter((0..self.nodes.len()).filter(|&to| to != from)));
        match action {
            Action::ReadLease if self.nodes[from].reads_lease => {
                self.nodes[from].inbox.extend(self.lease.map(|index| Event::Lease(mac(index))));
            }
            Action::ReadLease | Action::SuspectBackends => {}
            Action::Probe { .. } if self.nodes[from].trouble == Trouble::NoCarrier => {
                self.tell(from, Event::ProbeNotSent)
            }
            Action::AskWitnesses => {
                for to in others {
                    if self.sends(from) && self.receives(to, side) && self.sends(to) {
                        self.deliver(from, side, Event::Witness(mac(to)));
                    }
                }
                if self.has_router && side == 0 && self.sends(from) {
                    self.deliver(from, side, Event::Witness(ROUTER));
                }
            }
            _ if !self.sends(from) => {}
            Action::Probe { .. } if self.fabric == Fabric::Answers && self.client_uses.is_some() => {
                if let Some(named) = self.client_uses.filter(|&named| named != from) {
                    self.deliver(from, side, Event::Answered(mac(named)));
                }
            }
            Action::Probe { asker } => {
                for to in others {
                    let Node { election, trouble, .. } = &self.nodes[to];
                    let answers = self.kernels_answer || (election.answers() && *trouble != Trouble::Stalled);
                    if self.deliver(to, side, Event::Asked { by: mac(from), asker }) && answers && self.sends(to) {
                        self.deliver(from, side, Event::Answered(mac(to)));
                    }
                }
                if self.has_stranger {
                    self.deliver(from, side, Event::Answered(STRANGER));
                }
            }
            // Any node's programs answer a TCP ping, whether or not it holds the address.
            Action::TcpPing(target) => {
                let to = others.into_iter().find(|&to| mac(to) == target && !self.nodes[to].ignores_tcp_pings);
                if to.is_some_and(|to| self.receives(to, side) && self.sends(to)) {
                    self.deliver(from, side, Event::Alive(target));
                }
            }
            Action::Announce => {
                if side == 0 && self.client_uses.replace(from) != Some(from) {
                    self.client_moves += 1;
                }
                for to in others.into_iter().filter(|_| self.fabric == Fabric::Floods).collect::<Vec<_>>() {
                    self.deliver(to, side, Event::Announced(mac(from)));
                }
            }
            Action::Resign => {
                for to in others {
                    self.deliver(to, side, Event::Resigned(mac(from)));
                }
            }
        }
    }
}
