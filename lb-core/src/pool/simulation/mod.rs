//! The pool's tests, on a virtual clock.

mod clients;
mod disconnects;
mod fleet;
mod overload;
mod preferences;
mod properties;
mod remote;
mod rules;
mod world;
