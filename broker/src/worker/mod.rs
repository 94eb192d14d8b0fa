//! The threads that serve connections.
//!
//! Each thread has a [`keelmq_session::worker::Worker`], which decides everything, and one task for
//! each connection. This module gives them sockets, timers and the store.

mod handle;
mod local;
mod settings;
mod shell;
mod socket;
mod thread;
mod timer;

pub use self::handle::WorkerHandle;
pub use self::local::{Driver, LocalWorker};
pub use self::thread::spawn;
