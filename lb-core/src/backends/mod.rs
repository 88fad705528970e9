//! Where connections go: which addresses are backends, and how each of them is.

pub mod discovery;
pub mod membership;
pub mod pool;
pub mod seeds;
