//! Why a run, or one of its clients, could not go on.

use std::io;

use crate::{bench, client};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Client(#[from] client::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Process(#[from] bench::Error),
    #[error("no answer came in time (--patience)")]
    NoAnswer(#[from] tokio::time::error::Elapsed),
    /// The broker did not do what a well-behaved client may expect.
    #[error("{0}")]
    Unserved(String),
    #[error("{0}")]
    Setup(String),
    #[error("interrupted")]
    Interrupted,
}
