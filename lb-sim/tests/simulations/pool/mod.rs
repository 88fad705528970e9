//! The pool by itself, where a rule needs events that are timed by hand.

mod clients;
mod overload;
mod preferences;
mod properties;
mod rules;
mod world;
