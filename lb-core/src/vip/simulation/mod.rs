//! The lifecycle's tests, on a virtual clock.

mod node;
mod operator;
mod properties;
mod rules;
mod stand_by;
