//! What clients dial, and which dataplane serves it.

pub mod endpoint;
pub mod flow_expiry;
pub mod interfaces;
pub mod netfilter;
pub mod service;
pub mod vip;
