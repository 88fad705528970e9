//! What the agent keeps in its directories: the backend cache, and the lock that makes it the only agent on the node.

pub mod cache;
pub mod history;
pub mod lock;
