//! How much stack the eBPF programs need by the count of older kernels, which is stricter than that of new ones.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use aya_obj::{Object, generated::bpf_insn};

/// A chain of calls may use this many bytes.
const LIMIT: u32 = 512;
/// Older kernels round each frame up to a multiple of this.
const GRANULE: u32 = 32;

const FRAME_POINTER: u8 = 10;
const MOVE_REGISTER: u8 = 0xbf;
const ADD_CONSTANT: u8 = 0x07;
const CALL: u8 = 0x85;
const PSEUDO_CALL: u8 = 1;

/// Fails for a program that the verifier of an older kernel would refuse for its stack.
pub fn ensure_fits(bytes: &[u8]) -> Result<()> {
    let mut object = Object::parse(bytes)?;
    object.relocate_calls(&object.functions.keys().map(|&(section, _)| section).collect())?;
    for (name, program) in &object.programs {
        let code = &object.functions.get(&program.function_key()).context("a program has no code")?.instructions;
        let starts = (0..code.len()).filter_map(|at| callee(code, at)).chain([code.len()]).collect();
        let frames = deepest_chain(code, &starts, 0);
        ensure!(total(&frames) <= LIMIT, "{name} needs over {LIMIT} bytes of stack, in frames of {frames:?}");
    }
    Ok(())
}

fn total(frames: &[u32]) -> u32 {
    frames.iter().map(|&frame| frame.max(1).next_multiple_of(GRANULE)).sum()
}

/// The frames of the function at `start`, and of the calls under it that need most.
fn deepest_chain(code: &[bpf_insn], starts: &BTreeSet<usize>, start: usize) -> Vec<u32> {
    let body = start..starts.range(start + 1..).next().copied().unwrap_or(code.len());
    let callees: BTreeSet<_> = body.clone().filter_map(|at| callee(code, at)).collect();
    let chains = callees.into_iter().map(|callee| deepest_chain(code, starts, callee));
    [vec![frame(&code[body])], chains.max_by_key(|frames| total(frames)).unwrap_or_default()].concat()
}

fn callee(code: &[bpf_insn], at: usize) -> Option<usize> {
    let is_call = code[at].code == CALL && code[at].src_reg() == PSEUDO_CALL;
    (at + 1).checked_add_signed(code[at].imm as isize).filter(|_| is_call)
}

/// The lowest place that a function reads, writes or takes the address of.
fn frame(body: &[bpf_insn]) -> u32 {
    let uses_stack = |it: &bpf_insn| it.src_reg() == FRAME_POINTER || it.dst_reg() == FRAME_POINTER;
    let accessed = body.iter().filter(|it| uses_stack(it)).map(|it| i32::from(it.off));
    let is_address =
        |pair: &&[bpf_insn]| pair[0].code == MOVE_REGISTER && uses_stack(&pair[0]) && pair[1].code == ADD_CONSTANT;
    let addressed = body.windows(2).filter(is_address).map(|pair| pair[1].imm);
    accessed.chain(addressed).fold(0, i32::min).unsigned_abs()
}

#[test]
fn the_chain_that_needs_most_is_found_and_each_frame_is_rounded_up() {
    const STORE: u8 = 0x7b;
    let instruction = |code, dst, src, off, imm| {
        let registers = bpf_insn::new_bitfield_1(dst, src);
        bpf_insn { code, _bitfield_align_1: [], _bitfield_1: registers, off, imm }
    };
    let code = [
        instruction(STORE, FRAME_POINTER, 1, -200, 0),
        instruction(CALL, 0, PSEUDO_CALL, 0, 1),
        instruction(CALL, 0, PSEUDO_CALL, 0, 1),
        instruction(STORE, FRAME_POINTER, 1, -8, 0),
        instruction(MOVE_REGISTER, 1, FRAME_POINTER, 0, 0),
        instruction(ADD_CONSTANT, 1, 0, 0, -296),
    ];
    let frames = deepest_chain(&code, &[3, 4].into(), 0);
    assert_eq!((total(&frames), frames), (544, vec![200, 296]));
}
