//! Which addresses are in the pool: the seeds, what the cluster lists, and what it listed lately.

pub mod api;
pub mod cache;
pub mod credentials;
pub mod endpoints;
pub mod members;
pub mod seeds;
