//! apiserver-lb, a node-local load balancer for the Kubernetes apiserver.
//!
//! The interface is the two programs. This library exists only so that they can share their code.

mod agent;
mod calico;
mod config;
mod ctl;
mod dataplane;
mod discovery;
mod floating;
mod lock;
mod manifest;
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
    sys::raw::use_builtin_resolver();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = {
        // The tasks that are left are dropped in here too: a request that is dropped in flight needs the runtime.
        let _context = runtime.enter();
        tokio::task::LocalSet::new().block_on(&runtime, work)
    };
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

#[test]
fn a_task_left_at_the_end_is_dropped_inside_the_runtime() {
    use std::{cell::Cell, rc::Rc};
    struct Witness(Rc<Cell<bool>>);
    impl Drop for Witness {
        fn drop(&mut self) {
            self.0.set(tokio::runtime::Handle::try_current().is_ok());
        }
    }
    let inside = Rc::new(Cell::new(false));
    let witness = Witness(inside.clone());
    block_on(async {
        Ok(tokio::task::spawn_local(async move {
            std::future::pending::<()>().await;
            drop(witness)
        }))
    })
    .unwrap();
    assert!(inside.get());
}
