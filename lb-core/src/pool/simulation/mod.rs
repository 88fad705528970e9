//! The pool's tests, on a virtual clock.

mod clients;
mod fleet;
mod overload;
mod properties;
mod remote;
mod rules;
mod world;
