//! `lbctl handover`: has this node give the floating VIP up, and waits to see who takes it.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use crate::{
    config::{Announce, Dirs},
    control::{
        client,
        schema::{Floating, Request, Status},
    },
};

/// By then a node whose address nobody took has taken it back.
const LIMIT: Duration = Duration::from_secs(6);
/// A successor names its own address twice a second.
const ADDRESS_WAIT: Duration = Duration::from_secs(1);

#[derive(Serialize)]
pub struct Handover {
    /// This node had the address.
    pub moved: bool,
    pub floating: Floating,
}

fn floating(dirs: &Dirs) -> Result<Floating> {
    client::request::<Status>(&dirs.state, &Request::Status)?.floating.context("this node has no --floating-vip")
}

pub fn run(dirs: &Dirs) -> Result<Handover> {
    let before = floating(dirs)?;
    ensure!(
        before.announce == Announce::L2,
        "every node announces {}, so there is nothing to hand over: stopping the agent withdraws this node's route",
        before.address
    );
    if !before.held {
        return Ok(Handover { moved: false, floating: before });
    }
    client::request::<()>(&dirs.state, &Request::Handover)?;
    let started = Instant::now();
    loop {
        sleep(Duration::from_millis(50));
        let floating = floating(dirs)?;
        let is_named = floating.holder_address.is_some() || started.elapsed() >= ADDRESS_WAIT;
        if !floating.held && floating.holder.is_some() && is_named {
            return Ok(Handover { moved: true, floating });
        }
        ensure!(
            started.elapsed() < LIMIT,
            "no other node took {} over, so this one keeps it: see `lbctl status` on the others",
            floating.address
        );
    }
}
