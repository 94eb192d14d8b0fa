//! The links between nodes. Each carries frames one way, with a 4-byte length before each.
//!
//! A link that breaks loses the frames in it and is made again. The planes repair such losses.

mod accept;
mod dial;
mod framing;
mod seeds;
mod socket;
mod tls;

pub(crate) use self::accept::{ReceivedFrame, accept};
pub(crate) use self::dial::Links;
pub(crate) use self::seeds::watch_seeds;
