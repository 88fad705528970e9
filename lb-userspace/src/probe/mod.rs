//! Asking backends how they are.

pub mod readyz;
pub mod syn;
