//! The single-threaded async runtime that a command runs on.

use crate::error::Error;

pub fn new() -> Result<tokio::runtime::Runtime, Error> {
    tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Error::Runtime)
}

pub fn block_on(command: impl Future<Output = Result<(), Error>>) -> Result<(), Error> {
    let runtime = new()?;
    let result = runtime.block_on(command);
    // Dropping the runtime would wait for a read of standard input that may never end.
    runtime.shutdown_background();
    result
}
