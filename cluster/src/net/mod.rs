//! The links between nodes. Each carries frames one way, with a 4-byte length before each.
//!
//! A link that breaks loses the frames in it and is made again. The planes repair such losses.

mod accept;
mod dial;
mod seeds;
mod tls;

use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;

pub(crate) use self::accept::{Arrival, accept};
pub(crate) use self::dial::Links;
pub(crate) use self::seeds::watch_seeds;

/// The largest MQTT packet fits, and so do the routes of millions of filters.
const MAX_FRAME_BYTES: usize = 512 << 20;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

/// A link is given up after this long without a sign of life, so that it is made anew when the
/// network returns, rather than when TCP next retries.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(10);

fn tune(stream: &TcpStream) -> std::io::Result<()> {
    stream.set_nodelay(true)?;
    let socket = SockRef::from(stream);
    #[cfg(target_os = "linux")]
    socket.set_tcp_user_timeout(Some(SILENCE_TIMEOUT))?;
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(SILENCE_TIMEOUT))
}
