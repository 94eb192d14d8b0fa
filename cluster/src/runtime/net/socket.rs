//! The options and timeouts of a link's TCP socket, at both ends.

use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;

pub(super) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

/// A link is given up after this long without a sign of life, so that it is made anew when the
/// network returns, rather than when TCP next retries.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) fn configure(stream: &TcpStream) -> std::io::Result<()> {
    stream.set_nodelay(true)?;
    let socket = SockRef::from(stream);
    #[cfg(target_os = "linux")]
    socket.set_tcp_user_timeout(Some(SILENCE_TIMEOUT))?;
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(SILENCE_TIMEOUT))
}
