//! Which backend gets a new connection. All three dataplanes and the simulation call this one function.

/// The weight of a backend that has finished ramping up.
pub const FULL_WEIGHT: u8 = 100;

/// How long a dataplane passes over a backend on its own evidence, unless the agent clears it sooner.
pub const PASS_OVER_NS: u64 = 3_000_000_000;

const RECENT_FAILURE_NS: u64 = 30_000_000_000;

/// New connections go to the lowest tier that has a backend of a usable family.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    /// This node's own apiserver, ready.
    Own,
    Ready,
    /// Probably fine: doubt that is not yet confirmed.
    Suspect,
    /// It works, but gets connections only while no better one does.
    Backup,
    /// Not ready, but it answers.
    Answering,
    /// Tried only when nothing answers.
    LastResort,
}

/// The tier for a client on the LAN, to which this node's own apiserver is no nearer than the others.
#[inline(always)]
pub fn tier_from_lan(tier: u8) -> u8 {
    tier.max(Tier::Ready as u8)
}

/// Orders the candidates for a new connection: the smallest key wins. The low byte is left free for an index.
///
/// The order is by tier, then by the dataplane's own evidence, then by connections relative to weight, then at
/// random with a bias to the greater weight.
#[inline(always)]
pub fn choice_key(tier: u8, passed_over: bool, connections: u64, weight: u8, random: u32) -> u64 {
    let tier = if passed_over { tier.max(Tier::Suspect as u8) } else { tier };
    let weight = u64::from(weight.max(1));
    let load = (connections.min(0x7_ffff) << 8) / weight;
    let luck = u64::from(random & 0xf_ffff) / weight;
    u64::from(tier) << 56 | u64::from(passed_over) << 55 | load << 28 | luck << 8
}

/// The key of a backend that has failed a connection since the agent went, when nobody will find out that it is back.
///
/// At first it comes after every other. Later it comes after those that take clients, and so is tried again rather than
/// one that is drained or unready. Of several, the one that failed first is tried first.
#[inline(always)]
pub fn key_after_failure(tier: u8, failed_at_ns: u64, now_ns: u64) -> u64 {
    let is_recent = now_ns.wrapping_sub(failed_at_ns) < RECENT_FAILURE_NS;
    let tier = if is_recent { Tier::LastResort as u8 + 1 } else { tier.max(Tier::Suspect as u8) };
    u64::from(tier) << 56 | 1 << 55 | (failed_at_ns >> 17) << 8
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_an_agent_a_backend_that_failed_comes_last_and_the_oldest_failure_first() {
        let worst_of_the_others = choice_key(Tier::LastResort as u8, true, u64::MAX, 1, u32::MAX);
        let keys = [0, 1_000_000, u64::MAX].map(|at| key_after_failure(Tier::Own as u8, at, at));
        assert!(worst_of_the_others < keys[0] && keys[0] < keys[1] && keys[1] < keys[2]);
        assert!(keys.iter().all(|key| key & 0xff == 0 && key | 0xff != u64::MAX));
    }

    #[test]
    fn an_old_failure_comes_after_the_backends_that_take_clients_and_before_a_drained_one() {
        let key = key_after_failure(Tier::Ready as u8, 0, RECENT_FAILURE_NS);
        assert!(choice_key(Tier::Suspect as u8, false, u64::MAX, 1, u32::MAX) < key);
        assert!(key < choice_key(Tier::Backup as u8, false, 0, 100, 0));
    }

    #[test]
    fn tier_beats_load_and_load_beats_luck() {
        let (ready, suspect) = (Tier::Ready as u8, Tier::Suspect as u8);
        assert!(choice_key(ready, false, u64::MAX, 1, u32::MAX) < choice_key(suspect, false, 0, 100, 0));
        assert!(choice_key(ready, false, 7, 100, u32::MAX) < choice_key(ready, false, 8, 100, 0));
        assert!(choice_key(ready, false, 90, 100, 0) < choice_key(ready, false, 10, 10, 0));
        assert_eq!(choice_key(ready, false, u64::MAX, 0, u32::MAX) & 0xff, 0);
    }

    #[test]
    fn a_passed_over_backend_is_a_suspect_at_best_and_last_of_its_tier_however_idle() {
        let busy = |tier: Tier| choice_key(tier as u8, false, u64::MAX, 1, u32::MAX);
        let idle = |tier: Tier, passed_over| choice_key(tier as u8, passed_over, 0, 100, 0);
        assert!((busy(Tier::Suspect)..idle(Tier::Backup, false)).contains(&idle(Tier::Own, true)));
        assert!(busy(Tier::LastResort) < idle(Tier::LastResort, true));
    }
}
