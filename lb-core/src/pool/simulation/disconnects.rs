//! `--disconnect` on one node, and on 5,000.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use lb_common::Exchange;

use super::world::ms;
use crate::{
    model::{BackendState, Disconnect, PlanEntry, Time},
    pool::{DisconnectAction, Disconnects, Sample},
};

fn at(host: u8) -> SocketAddr {
    ([192, 0, 2, host], 6443).into()
}

#[derive(Clone, Copy)]
enum Client {
    Idle,
    /// It writes every 2 s, and is answered after 300 ms.
    Leader,
    /// It receives all the time.
    Streaming,
    /// It sends a request every second, and never gets an answer.
    Waiting,
}

impl Client {
    fn sample(self, id: u64, now: Time) -> Sample {
        let time = now.as_millis() as u32;
        let (sent, received) = match self {
            Self::Idle => (0, 0),
            Self::Leader => ((time + 300) / 2000 * 600, time / 2000 * 600),
            Self::Streaming => (0, time),
            Self::Waiting => ((time / 1000 + 1) * 600, 0),
        };
        let exchange = if sent > received { Exchange::ClientSentLast } else { Exchange::BackendSentLast };
        Sample { id, backend: at(1), sent, received, unacknowledged: 0, exchange }
    }
}

struct Node {
    disconnects: Disconnects,
    order: Disconnect,
    clients: BTreeMap<u64, Client>,
    now: Time,
    resets: Vec<(u64, Time)>,
    is_finished: bool,
}

impl Node {
    fn new(clients: &[Client], order: Disconnect, seed: u64) -> Self {
        let (disconnects, clients) = (Disconnects::new(seed), (0..).zip(clients.iter().copied()).collect());
        Self { disconnects, order, clients, now: Time::ZERO, resets: Vec::new(), is_finished: false }
    }

    fn run(&mut self, other: BackendState, seconds: u64) {
        let plan = [PlanEntry { state: other, ..PlanEntry::ready(at(2)) }];
        let end = self.now + Duration::from_secs(seconds);
        self.disconnects.update(&[(at(1), self.order)].into(), &plan, self.now);
        while let Some(due) = self.disconnects.deadline().filter(|&due| due <= end) {
            self.now = due;
            assert_eq!(self.disconnects.poll(due), [(at(1), DisconnectAction::List)]);
            let samples: Vec<_> = self.clients.iter().map(|(&id, client)| client.sample(id, due)).collect();
            self.disconnects.handle_list(at(1), Some(&samples), due);
            for (_, action) in self.disconnects.poll(due) {
                let DisconnectAction::Reset(ids) = action else {
                    self.is_finished = true;
                    continue;
                };
                self.clients.retain(|id, _| !ids.contains(id));
                self.resets.extend(ids.into_iter().map(|id| (id, due)));
            }
        }
        self.now = end;
    }
}

#[test]
fn each_connection_is_moved_at_its_quietest_and_never_while_it_waits() {
    for seed in 0..200 {
        let clients = [Client::Idle, Client::Leader, Client::Streaming, Client::Waiting];
        let mut node = Node::new(&clients, Disconnect::for_fleet(1, 100), seed);
        node.run(BackendState::Ready, 200);
        let times: BTreeMap<_, _> = node.resets.iter().copied().collect();
        assert!(node.resets.len() == 3 && !times.contains_key(&3) && !node.is_finished, "seed {seed}: {times:?}");
        assert!((ms(2000)..ms(5000)).contains(&times[&0]) && times[&2] >= ms(60_000), "seed {seed}: {times:?}");
        assert!((500..1700).contains(&(times[&1].as_millis() % 2000)) && times[&1] < ms(8000), "seed {seed}");
    }
}

#[test]
fn nothing_moves_without_a_ready_backend_and_a_client_that_comes_back_stays() {
    let mut node = Node::new(&[Client::Idle; 10], Disconnect::for_fleet(1, 0), 1);
    node.run(BackendState::Suspect, 100);
    assert_eq!(node.resets, []);
    node.run(BackendState::Ready, 3);
    node.run(BackendState::Dead, 100);
    assert_eq!(node.resets.len(), 5);
    node.clients.insert(99, Client::Idle);
    node.run(BackendState::Ready, 100);
    assert!(node.is_finished && node.resets.len() == 10 && node.clients.keys().eq(&[99]));
}

/// Each node has four connections, of which each is on the drained one of three backends with a chance of a third.
#[test]
fn a_fleet_that_disconnects_spreads_its_handshakes() {
    const NODES: usize = 5000;
    let mut table = "| `--disconnect` | Moved | Takes, s | Most new connections at another apiserver in a second |\n\
                     | --- | --- | --- | --- |"
        .to_owned();
    let peaks = [("paced", NODES), ("if every node started at once", 0)].map(|(name, paced_for)| {
        let (mut rng, mut arrivals) = (fastrand::Rng::with_seed(1), BTreeMap::<_, usize>::new());
        for seed in 0..NODES as u64 {
            let clients = vec![Client::Idle; (0..4).filter(|_| rng.u8(..3) == 0).count()];
            let mut node = Node::new(&clients, Disconnect::for_fleet(1, paced_for), seed);
            node.run(BackendState::Ready, 200);
            assert!(node.is_finished && node.clients.is_empty());
            for (_, time) in node.resets {
                *arrivals.entry((time.as_secs(), rng.bool())).or_default() += 1;
            }
        }
        let (moved, peak) = (arrivals.values().sum::<usize>(), *arrivals.values().max().unwrap());
        table += &format!("\n| {name} | {moved} | {} | {peak} |", arrivals.last_key_value().unwrap().0.0 + 1);
        peak
    });
    println!("{table}\n");
    assert!(peaks[0] <= 75 && peaks[1] > 3000, "{peaks:?}");
}
