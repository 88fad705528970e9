//! What both programs do at their start and their end.

use std::process::ExitCode;

use crate::{sys::raw, text::printable_lines};

pub fn usage_error(error: &anyhow::Error) -> ExitCode {
    eprintln!("error: {}", printable_lines(&format!("{error:#}")));
    ExitCode::from(2)
}

pub fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    raw::use_builtin_resolver();
    raw::use_one_heap();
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
