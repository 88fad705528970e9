use Announcement::{Announced, LastResort, Withdrawn};

use super::*;

const OWN: &str = "192.0.2.11:6443";

/// Each letter is a backend, and the first is the node's own.
fn plan(letters: &str) -> Vec<PlanEntry> {
    let entry = |(index, letter)| {
        let (state, tier, reason) = match letter {
            'r' => (BackendState::Ready, Tier::Ready, None),
            'u' => (BackendState::Unready, Tier::Answering, Some(BackendReason::Hung)),
            'c' => (BackendState::Refusing, Tier::LastResort, Some(BackendReason::PortClosed)),
            'd' => (BackendState::Dead, Tier::LastResort, Some(BackendReason::Silent)),
            's' => (BackendState::Draining, Tier::Backup, Some(BackendReason::ShuttingDown)),
            'l' => (BackendState::Draining, Tier::Backup, Some(BackendReason::Unlisted)),
            _ => (BackendState::Suspect, Tier::Answering, Some(BackendReason::NewConnectionsFail("refused".into()))),
        };
        PlanEntry { state, tier, reason, ..PlanEntry::ready(([192, 0, 2, 11 + index as u8], 6443).into()) }
    };
    letters.chars().enumerate().map(entry).collect()
}

fn update(route: &mut Route, dataplane: Dataplane, path: Path, letters: &str) -> Announcement {
    let (vip, own) = ("198.51.100.1:6443".parse().unwrap(), &[OWN.parse().unwrap()]);
    route.update(&Situation { vip, dataplane, path, plan: &plan(letters), own, is_cordoned: false });
    route.announcement
}

#[test]
fn a_serving_node_withdraws_only_when_it_cannot_serve() {
    for (letters, masquerade, local) in [
        ("rrr", Announced, Announced),
        ("rdd", Announced, Announced),
        ("crr", Announced, Withdrawn),
        ("frr", Announced, Withdrawn),
        ("srr", Announced, Withdrawn),
        ("suu", Announced, Announced),
        ("lrr", Announced, LastResort),
        ("uuu", Announced, Announced),
        ("uud", Announced, Announced),
        ("u", Announced, Announced),
        ("udd", LastResort, LastResort),
        ("cff", LastResort, Withdrawn),
        ("cdd", Withdrawn, Withdrawn),
    ] {
        for (dataplane, expected) in [(Dataplane::Packet, masquerade), (Dataplane::Local, local)] {
            let mut route = Route::ANNOUNCED;
            assert_eq!(update(&mut route, dataplane, Path::Working, letters), expected, "{letters} on {dataplane}");
        }
    }
}

#[test]
fn an_outage_of_etcd_changes_nothing_in_whatever_order_it_is_seen() {
    let mut rng = fastrand::Rng::with_seed(1);
    for dataplane in [Dataplane::Packet, Dataplane::Proxy, Dataplane::Local] {
        let mut route = Route::ANNOUNCED;
        for _ in 0..1000 {
            let letters: String = (0..3).map(|_| if rng.bool() { 'r' } else { 'u' }).collect();
            assert_eq!(update(&mut route, dataplane, Path::Working, &letters), Announced, "{letters}");
        }
    }
}

#[test]
fn an_unready_apiserver_loses_its_route_once_it_is_shown_to_be_worse_and_a_starting_one_gets_none() {
    let mut route = Route::default();
    for (letters, expected) in [("crr", Withdrawn), ("urr", Withdrawn), ("rrr", Announced), ("urr", Announced)] {
        assert_eq!(update(&mut route, Dataplane::Local, Path::Working, letters), expected, "{letters}");
    }
    route.handle_own_apiserver_reset(Dataplane::Packet);
    assert_eq!(route.announcement, Announced);
    route.handle_own_apiserver_reset(Dataplane::Local);
    for (letters, expected) in [("urr", Withdrawn), ("uuu", Announced)] {
        assert_eq!(update(&mut route, Dataplane::Local, Path::Working, letters), expected, "{letters}");
    }
}

#[test]
fn a_path_draws_clients_only_once_it_has_been_proved() {
    let mut route = Route::default();
    for (path, expected) in [
        (Path::Changing, Withdrawn),
        (Path::Untested, Withdrawn),
        (Path::Working, Announced),
        (Path::Changing, Announced),
        (Path::Untested, Announced),
        (Path::FailsSelfTest, LastResort),
        (Path::Unserved, Withdrawn),
    ] {
        assert_eq!(update(&mut route, Dataplane::Packet, path, "rrr"), expected, "{path:?}");
    }
    assert_eq!(update(&mut route, Dataplane::Packet, Path::FailsSelfTest, "uuu"), LastResort);
}
