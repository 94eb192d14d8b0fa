//! HAProxy's PROXY header, versions 1 and 2, in which a load balancer names the real client.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use proxy_header::{Error, ParseConfig, ProxyHeader};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

use super::stream::invalid;
use crate::config::Network;

/// Takes the header and not a byte more. Returns the client's address, or the proxy's own if the
/// header names none, as in a health check.
pub async fn accept(
    tcp: &mut TcpStream,
    peer: SocketAddr,
    proxies: &[Network],
) -> io::Result<SocketAddr> {
    if !proxies.iter().any(|proxy| proxy.contains(peer.ip())) {
        return Err(invalid("the address is not one of this listener's proxies"));
    }
    let config = ParseConfig { include_tlvs: false, ..ParseConfig::default() };
    // The format bounds this: at 107 bytes in version 1, and by a two-byte length in version 2.
    let mut header = Vec::new();
    let mut chunk = [0; 256];
    loop {
        let (taken, seen) = (header.len(), tcp.peek(&mut chunk).await?);
        if seen == 0 {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        header.extend_from_slice(&chunk[..seen]);
        match ProxyHeader::parse(&header, config) {
            Ok((parsed, len)) => {
                let client = parsed.proxied_address().map_or(peer, |address| address.source);
                tcp.read_exact(&mut chunk[..len - taken]).await?;
                return Ok(SocketAddr::new(client.ip().to_canonical(), client.port()));
            }
            Err(Error::BufferTooShort) => _ = tcp.read_exact(&mut chunk[..seen]).await?,
            Err(_) => return Err(invalid("the connection does not start with a PROXY header")),
        }
    }
}
