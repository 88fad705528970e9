//! What the socket and packet programs share: the plan, the choice of a backend, and reports to the agent.
//!
//! Each of the two objects gets its own copy of these maps, so either dataplane can fail without the other.
//!
//! The functions named `lb_` are exported. The verifier checks such a function once, instead of once for each way of
//! reaching it, which keeps the agent's start short. Before Linux 5.12 it may take only numbers and the program's context.
//!
//! A chain of calls has 512 bytes of stack, and older kernels round each frame up to 32. `cargo xtask ebpf` checks that it fits.
#![no_std]
#![cfg(feature = "kernel")]
#![feature(core_intrinsics)]
#![expect(internal_features, reason = "the BPF target has atomics only as intrinsics")]
#![expect(unsafe_code, reason = "map values and kernel helpers are reached through raw pointers")]

use core::intrinsics::{AtomicOrdering, atomic_xadd};

use aya_ebpf::{
    Global,
    bindings::BPF_F_NO_PREALLOC,
    helpers::{bpf_get_prandom_u32, bpf_ktime_get_coarse_ns, bpf_ktime_get_ns},
    macros::map,
    maps::{Array, HashMap, RingBuf},
};
use lb_common::{
    BACKEND_SLOTS, BackendInfo, Control, Counter, CounterKind, Event, HEARTBEAT_LIFETIME_NS, IpPort, MAX_BACKENDS,
    MAX_VIPS, PLAN_SLOTS, Plan, PlannedVip, Stats, TroubleKind, choice_key, key_after_failure, tier_from_lan,
};

#[map(name = "lb_control")]
static CONTROL: Array<Control> = Array::with_max_entries(1, 0);
#[map(name = "lb_plans")]
static PLANS: Array<Plan> = Array::with_max_entries(PLAN_SLOTS, 0);
#[map(name = "lb_notes")]
static BACKEND_INFO: HashMap<IpPort, BackendInfo> = HashMap::with_max_entries(BACKEND_SLOTS, 0);
#[map(name = "lb_stats")]
static STATS: HashMap<IpPort, Stats> = HashMap::with_max_entries(BACKEND_SLOTS, 0);
#[map(name = "lb_counters")]
static COUNTERS: Array<Counter> = Array::with_max_entries(CounterKind::SLOTS, 0);
#[map(name = "lb_events")]
static EVENTS: RingBuf = RingBuf::with_byte_size(1 << 16, 0);
/// When the agent last vouched for the plan. This map and the next are not pinned: each agent's programs have their own.
#[map(name = "lb_heartbeat")]
static HEARTBEAT: Array<u64> = Array::with_max_entries(1, 0);
/// When each backend last failed a connection with no agent there to judge it.
#[map(name = "lb_failures")]
static FAILURES: HashMap<IpPort, u64> = HashMap::with_max_entries(BACKEND_SLOTS, BPF_F_NO_PREALLOC);

/// The loader sets this where the kernel has the coarse clock, which came with Linux 5.11.
#[unsafe(no_mangle)]
static HAS_COARSE_CLOCK: Global<u8> = Global::new(0);

pub const MILLISECOND: u64 = 1_000_000;
const REPORT_INTERVAL: u64 = 50 * MILLISECOND;
const LOG_INTERVAL: u64 = 60_000 * MILLISECOND;

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { bpf_ktime_get_ns() }
}

/// The same clock as of the last timer tick, which is much cheaper to read.
#[inline(always)]
pub fn coarse_now() -> u64 {
    // SAFETY: the helper takes no arguments.
    if HAS_COARSE_CLOCK.load() == 0 { now() } else { unsafe { bpf_ktime_get_coarse_ns() } }
}

#[inline(always)]
pub fn random() -> u32 {
    // SAFETY: the helper takes no arguments.
    unsafe { bpf_get_prandom_u32() }
}

/// Looks up an entry to change in place. Another CPU may do the same, so each field has one writer, or is a
/// timestamp for which any recent value will do, or goes through [`increment`].
#[inline(always)]
#[expect(clippy::mut_from_ref, reason = "map values are shared memory that the kernel owns")]
pub fn entry<'m, K, V>(map: &'m HashMap<K, V>, key: &K) -> Option<&'m mut V> {
    // SAFETY: a map value stays allocated until the program returns.
    map.get_ptr_mut(key).map(|value| unsafe { &mut *value })
}

/// A plain atomic add. One whose result is used would need Linux 5.12.
#[inline(always)]
pub fn add(counter: &mut u64, amount: i64) {
    // SAFETY: the pointer comes from a reference to an aligned map value.
    unsafe { atomic_xadd::<u64, u64, { AtomicOrdering::Relaxed }>(counter, amount as u64) };
}

#[inline(always)]
pub fn increment(counter: &mut u64) {
    add(counter, 1);
}

#[inline(always)]
pub fn control() -> Option<&'static Control> {
    CONTROL.get(0)
}

#[inline(always)]
pub fn backend_info(backend: &IpPort) -> Option<&'static BackendInfo> {
    entry(&BACKEND_INFO, backend).map(|info| &*info)
}

#[inline(always)]
pub fn stats(backend: &IpPort) -> Option<&'static mut Stats> {
    entry(&STATS, backend)
}

#[inline(always)]
pub fn is_vip(control: &Control, address: &IpPort) -> bool {
    let (first, second, port) = address.to_registers();
    lb_find_vip(control.slot, first, second, port) != 0
}

#[inline(always)]
fn last_heartbeat() -> u64 {
    HEARTBEAT.get(0).copied().unwrap_or(0)
}

/// Whether an agent keeps the plan current.
#[inline(always)]
pub fn is_attended(now: u64) -> bool {
    now < last_heartbeat().wrapping_add(HEARTBEAT_LIFETIME_NS)
}

/// The plan's entry for a VIP or an intercepted address.
#[inline(always)]
pub fn find_vip(control: &Control, address: &IpPort) -> Option<&'static PlannedVip> {
    let (slot, (first, second, port)) = (control.slot, address.to_registers());
    let index = lb_find_vip(slot, first, second, port).checked_sub(1)?;
    Some(&PLANS.get(slot)?.vips[index as usize % MAX_VIPS])
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn lb_find_vip(slot: u32, first: u64, second: u64, port: u32) -> u32 {
    let Some(plan) = PLANS.get(slot) else { return 0 };
    let address = IpPort::from_registers(first, second, port);
    for index in 0..MAX_VIPS {
        if index as u32 >= plan.vip_count {
            break;
        }
        if plan.vips[index].address == address {
            return index as u32 + 1;
        }
    }
    0
}

/// The families that a connection can be sent to.
#[derive(Clone, Copy)]
#[repr(u8)]
pub enum Families {
    V4 = 1,
    V6 = 2,
    Both = 3,
}

/// The backend for a new connection, if the plan has one of a usable family.
#[inline(always)]
pub fn choose(control: &Control, families: Families, from_lan: bool) -> Option<&'static IpPort> {
    best(control, families as u32, from_lan)
}

/// The same for an intercepted endpoint. It has somewhere else to go, so a backend that is passed over will not do.
#[inline(always)]
pub fn choose_for_endpoint(control: &Control, families: Families, bit: u8) -> Option<&'static IpPort> {
    best(control, families as u32 | u32::from(bit) << 8, false)
}

/// `wanted` has the families in its first byte, and any endpoint's bit in its second.
#[inline(always)]
fn best(control: &Control, wanted: u32, from_lan: bool) -> Option<&'static IpPort> {
    let slot = control.slot;
    let plan = PLANS.get(slot)?;
    let best = lb_best_key(slot, wanted, from_lan.into());
    if best == u64::MAX { None } else { Some(&plan.backends[best as usize % MAX_BACKENDS].address) }
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn lb_best_key(slot: u32, wanted: u32, from_lan: u32) -> u64 {
    let Some(plan) = PLANS.get(slot) else { return u64::MAX };
    let now = now();
    let mut best = u64::MAX;
    for index in 0..MAX_BACKENDS as u32 {
        if index >= plan.backend_count {
            break;
        }
        best = best.min(lb_key(slot, index, wanted, from_lan, now));
    }
    best
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn lb_key(slot: u32, index: u32, wanted: u32, from_lan: u32, now: u64) -> u64 {
    let Some(plan) = PLANS.get(slot) else { return u64::MAX };
    let index = index as usize % MAX_BACKENDS;
    let backend = &plan.backends[index];
    let family = if backend.address.ip.is_v4() { Families::V4 } else { Families::V6 };
    let endpoint = (wanted >> 8) as u8;
    if family as u32 & wanted == 0 || backend.weight == 0 || backend.endpoints & endpoint != endpoint {
        return u64::MAX;
    }
    let Some(stats) = stats(&backend.address) else { return u64::MAX };
    let Some(info) = backend_info(&backend.address) else { return u64::MAX };
    let tier = if from_lan == 0 { backend.tier } else { tier_from_lan(backend.tier) };
    let passed_over = stats.passed_over(info, now);
    if passed_over && endpoint != 0 {
        return u64::MAX;
    }
    if !is_attended(now)
        && let Some(&mut failed_at) = entry(&FAILURES, &backend.address)
        && failed_at > last_heartbeat()
    {
        return key_after_failure(tier, failed_at, now) | index as u64;
    }
    choice_key(tier, passed_over, stats.connections(info), backend.weight, random()) | index as u64
}

/// Tells the agent, if there is one, and passes over the backend for a while unless the sign is a mere hint.
#[inline(always)]
pub fn report(backend: &IpPort, sign: TroubleKind) {
    let (first, second, port) = backend.to_registers();
    lb_report(first, second, port, sign);
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn lb_report(first: u64, second: u64, port: u32, sign: TroubleKind) -> u32 {
    let backend = &IpPort::from_registers(first, second, port);
    let Some(stats) = stats(backend) else { return 0 };
    let (now, severity) = (now(), sign.severity());
    if severity >= TroubleKind::Retransmission.severity() {
        stats.marked_at = now;
    }
    if sign.is_failed_connect() && !is_attended(now) {
        // The map has room for every backend of a plan.
        let _ = FAILURES.insert(backend, now, 0);
    }
    let last = stats.reported_at;
    if now >= last.wrapping_add(REPORT_INTERVAL) || severity > last & TroubleKind::SEVERITY_BITS {
        stats.reported_at = now & !TroubleKind::SEVERITY_BITS | severity;
        // The ring fills only while no agent reads it, and the mark above needs no agent.
        send_event(backend, sign);
    }
    0
}

#[inline(always)]
pub fn send_event(backend: &IpPort, sign: TroubleKind) {
    let _ = EVENTS.output::<Event>(&Event { backend: *backend, sign: sign as u32 }, 0);
}

/// Counts a rare event. Those that an operator must hear of also reach the log, once a minute at most.
#[inline(always)]
pub fn count(what: CounterKind) {
    let Some(counter) = COUNTERS.get_ptr_mut(what as u32) else { return };
    // SAFETY: an array's value lives as long as the map.
    let counter = unsafe { &mut *counter };
    increment(&mut counter.count);
    if matches!(what, CounterKind::TableFull | CounterKind::NoBackend) {
        let now = now();
        if counter.logged_at == 0 || now.wrapping_sub(counter.logged_at) >= LOG_INTERVAL {
            counter.logged_at = now;
            if what == CounterKind::TableFull {
                lb_log_table_full()
            } else {
                lb_log_no_backend()
            };
        }
    }
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn lb_log_table_full() -> u32 {
    aya_log_ebpf::warn!(&(), "the flow table is full; see `lbctl flows`");
    0
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn lb_log_no_backend() -> u32 {
    aya_log_ebpf::warn!(&(), "a VIP has no backend of its family");
    0
}

/// This is never loaded. Unless an object has a program of this kind, aya goes on when it fails to load the object's
/// BTF, as it does for want of a descriptor. The verifier then knows of no exported function, and gives up after minutes.
#[unsafe(link_section = "fentry/lb_needs_btf")]
#[unsafe(no_mangle)]
extern "C" fn lb_needs_btf() -> i32 {
    0
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier rejects a program that can reach this loop.
    loop {}
}

/// The state of the TCP socket that would receive a segment from `from` to `to`, or zero if there is none.
///
/// # Safety
///
/// `ctx` must be the running program's context.
#[inline(always)]
pub unsafe fn socket_state(ctx: *mut core::ffi::c_void, from: &IpPort, to: &IpPort) -> u32 {
    use aya_ebpf::helpers::{bpf_sk_release, bpf_skc_lookup_tcp};
    const CURRENT_NAMESPACE: u64 = u64::MAX;
    let ports = u32::from(from.port.0) | u32::from(to.port.0) << 16;
    let (a, b) = (&from.ip.0, &to.ip.0);
    // SAFETY: each array has the layout of its arm of `bpf_sock_tuple`, and the socket is released after one read.
    unsafe {
        let socket = if to.ip.is_v4() {
            bpf_skc_lookup_tcp(ctx, [a[3], b[3], ports].as_mut_ptr().cast(), 12, CURRENT_NAMESPACE, 0)
        } else {
            let mut tuple = [a[0], a[1], a[2], a[3], b[0], b[1], b[2], b[3], ports];
            bpf_skc_lookup_tcp(ctx, tuple.as_mut_ptr().cast(), 36, CURRENT_NAMESPACE, 0)
        };
        if socket.is_null() {
            return 0;
        }
        let state = (*socket).state;
        bpf_sk_release(socket.cast());
        state
    }
}
