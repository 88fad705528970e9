//! `lbctl doctor`: whether this node will work and, for each problem, what to do. It tries things rather than guess
//! from versions, and works before installation and with the API down.

mod clients;
mod cluster;
mod endpoints;
mod floating;
mod kernel;
mod path;
mod rbac;
mod routes;
mod trial;

use std::fmt;

use anyhow::Result;

use serde::Serialize;

use self::cluster::Backends;
use super::{node, processes};
use crate::{
    config::{Announce, Config, values},
    kube::credentials::CredentialSource,
    preflight,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum CheckResult {
    Ok,
    /// It will work, but less well than it could.
    Warn,
    Fail,
    /// It could not be checked.
    Skip,
}

#[derive(Serialize)]
struct Finding {
    check: String,
    result: CheckResult,
    detail: String,
}

#[derive(Default, Serialize)]
pub struct Findings {
    pub ok: bool,
    checks: Vec<Finding>,
}

impl Findings {
    fn add(&mut self, result: CheckResult, check: impl fmt::Display, detail: impl fmt::Display) {
        self.checks.push(Finding { check: check.to_string(), result, detail: detail.to_string() });
    }
}

impl fmt::Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let word = |outcome| match outcome {
            CheckResult::Ok => "ok",
            CheckResult::Warn => "warn",
            CheckResult::Fail => "FAIL",
            CheckResult::Skip => "skip",
        };
        let rows = self.checks.iter().map(|c| [word(c.result).into(), c.check.clone(), c.detail.clone()]);
        let summary =
            if self.ok { "This node will work." } else { "This node will NOT work until each FAIL is put right." };
        writeln!(f, "{}\n{summary}", super::show::table(["RESULT", "CHECK", "DETAIL"], rows))
    }
}

pub async fn run(mut config: Config) -> Result<Findings> {
    // What is installed speaks for whatever the flags leave open.
    let mut installed = node::status(&config.dirs).ok();
    installed.iter_mut().for_each(|status| super::clients::complete(&config.dirs, status));
    let mut findings = Findings::default();
    // An agent that is installed has the seeds and the credentials that these flags may leave out.
    let can_discover = installed.is_some() || CredentialSource::find(None).is_some();
    for refusal in preflight::refusals(&config, can_discover).await {
        findings.add(CheckResult::Fail, "settings", refusal);
    }
    if let Some(status) = &installed {
        if let Some(floating) = &status.floating {
            if config.floating.vips.is_empty() {
                (config.floating.vips, config.floating.announce) = (floating.addresses(), floating.announce);
            }
            config.interface = config.interface.or(floating.interface.clone());
        }
        let vips = status.vips.iter().map(|vip| vip.address);
        let vips: Vec<_> = vips.filter(|vip| !config.floating.vips.contains(vip)).collect();
        if config.given_vips.is_empty() && vips != config.local_vips() {
            config.given_vips = vips;
        }
        if config.intercept.is_empty() {
            config.intercept =
                status.endpoints.iter().filter_map(|each| values::endpoint(&each.endpoint).ok()).collect();
        }
        if let Some(agent) = status.agent.clone() {
            config.kubeconfig = config.kubeconfig.or(agent.kubeconfig);
            // An agent in a container knows the cgroup by another path.
            config.cgroup = config.cgroup.or(agent.cgroup.filter(|path| path.exists()));
        }
    }
    kernel::check(&config, installed.as_ref(), &mut findings);
    match cluster::check(&config, installed.as_ref(), &mut findings).await {
        Backends::Checked(plan) => path::check(&config, installed.as_ref(), &plan, &mut findings).await,
        Backends::NotYetCreated => path::check(&config, None, &[], &mut findings).await,
    }
    if let Some(status) = &installed {
        clients::check(status, &mut findings);
    }
    match config.floating.announce {
        Announce::L2 => floating::check(&config, installed.as_ref(), &mut findings).await,
        Announce::Bgp | Announce::Route => routes::check(&config.floating, installed.as_ref(), &mut findings).await,
    }
    findings.ok = findings.checks.iter().all(|finding| finding.result != CheckResult::Fail);
    Ok(findings)
}
