//! The pool's tests, on a virtual clock.

mod fleet;
mod properties;
mod rules;
mod world;
