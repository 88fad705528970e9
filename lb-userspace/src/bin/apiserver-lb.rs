//! The two programs share nearly all of their code, so a release has this one under both names.

use std::{env, path::Path, process::ExitCode};

fn main() -> ExitCode {
    let is_lbctl = env::args_os().next().is_some_and(|name| Path::new(&name).ends_with("lbctl"));
    if is_lbctl { lb_userspace::lbctl_main() } else { lb_userspace::agent_main() }
}
