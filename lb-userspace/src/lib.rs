//! apiserver-lb, a node-local load balancer for the Kubernetes apiserver.
//!
//! The interface is the two programs. This library exists only so that they can share their code.

mod agent;
mod calico;
mod config;
mod ctl;
mod dataplane;
mod discovery;
mod lock;
mod pool;
mod probe;
mod report;
mod sys;

use std::process::ExitCode;

#[doc(hidden)]
pub use {agent::start::main as agent_main, ctl::main as lbctl_main};

fn usage_error(error: &anyhow::Error) -> ExitCode {
    eprintln!("error: {error:#}");
    ExitCode::from(2)
}

fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = tokio::task::LocalSet::new().block_on(&runtime, work);
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    result
}

/// A few random edits, for the tests that feed each parser rubbish.
#[cfg(test)]
fn mutated(sample: &[u8], rng: &mut fastrand::Rng) -> Vec<u8> {
    let mut bytes = sample.to_vec();
    for _ in 0..rng.usize(1..4) {
        let at = rng.usize(..bytes.len());
        match rng.u8(..4) {
            0 => bytes[at] = rng.u8(..),
            1 => bytes.insert(at, rng.choice(*b"{}[]:,-&*!|>'\"#\n 09").unwrap()),
            2 => drop(bytes.remove(at)),
            _ => bytes.extend_from_within(at..),
        }
    }
    bytes
}
