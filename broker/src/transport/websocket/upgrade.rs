//! The HTTP request that opens a WebSocket (RFC 6455, section 4.2).

use std::io::{self, ErrorKind};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tungstenite::handshake::machine::TryParse;
use tungstenite::handshake::server::{Request, create_response, write_response};
use tungstenite::http::HeaderValue;
use tungstenite::http::header::SEC_WEBSOCKET_PROTOCOL;

use super::origin;
use crate::config::Listener;
use crate::transport::stream::{Stream, invalid};

/// Leaves room for a browser's cookies.
const MAX_REQUEST_BYTES: usize = 32 << 10;

/// The standard's name (MQTT-6.0.0-4), and the one that MQTT 3.1 clients offer.
const SUBPROTOCOLS: [&str; 2] = ["mqtt", "mqttv3.1"];

const REFUSAL: &str = "HTTP/1.1 400 Bad Request\r\nConnection: close\r\n\
    Sec-WebSocket-Version: 13\r\nContent-Type: text/plain\r\n\r\n\
    This port serves MQTT over WebSocket, with the subprotocol mqtt.\n";

const FORBIDDEN: &str = "HTTP/1.1 403 Forbidden\r\nConnection: close\r\n\
    Content-Type: text/plain\r\n\r\nPages from that site may not connect.\n";

/// Any path is accepted.
pub async fn upgrade(stream: &mut Stream, listener: &Listener) -> io::Result<Request> {
    let read = read_request(stream).await.and_then(|request| Ok((respond(&request)?, request)));
    let (refusal, cause) = match read {
        Ok((response, request)) => match origin::unlisted(&request, listener) {
            Some(site) => {
                (FORBIDDEN, format!("the site {site:.200} is not in origins (strict_origins)"))
            }
            None => {
                stream.write_all(&response).await?;
                return stream.flush().await.map(|()| request);
            }
        },
        Err(error) if error.kind() == ErrorKind::InvalidData => (REFUSAL, error.to_string()),
        Err(error) => return Err(error),
    };
    _ = stream.write_all(refusal.as_bytes()).await;
    _ = stream.shutdown().await;
    Err(invalid(format!("WebSocket: {cause}")))
}

async fn read_request(stream: &mut Stream) -> io::Result<Request> {
    let mut bytes = Vec::with_capacity(1024);
    loop {
        let before = bytes.len();
        match stream.take((MAX_REQUEST_BYTES - before) as u64).read_buf(&mut bytes).await? {
            0 if before == MAX_REQUEST_BYTES => return Err(invalid("the request exceeds 32 KiB")),
            0 => return Err(ErrorKind::UnexpectedEof.into()),
            // Parsing starts over each time, so a request that trickles in is parsed once a line.
            _ if before > 0 && !bytes[before..].contains(&b'\n') => continue,
            _ => {}
        }
        match Request::try_parse(&bytes).map_err(not_an_upgrade)? {
            Some((len, request)) if len == bytes.len() => return Ok(request),
            Some(_) => return Err(invalid("the client has not waited for the response")),
            None => {}
        }
    }
}

fn respond(request: &Request) -> io::Result<Vec<u8>> {
    let mut response = create_response(request).map_err(not_an_upgrade)?;
    let offers = request.headers().get_all(SEC_WEBSOCKET_PROTOCOL);
    let mut offers = (offers.iter())
        .flat_map(|list| list.as_bytes().split(|&byte| byte == b','))
        .map(<[u8]>::trim_ascii)
        .peekable();
    if offers.peek().is_some() {
        let offers: Vec<_> = offers.collect();
        let chosen = SUBPROTOCOLS.into_iter().find(|name| offers.contains(&name.as_bytes()));
        let chosen = chosen.ok_or_else(|| invalid("the subprotocol mqtt is not offered"))?;
        response.headers_mut().insert(SEC_WEBSOCKET_PROTOCOL, HeaderValue::from_static(chosen));
    }
    let mut bytes = Vec::new();
    write_response(&mut bytes, &response).map_err(io::Error::other)?;
    Ok(bytes)
}

fn not_an_upgrade(error: tungstenite::Error) -> io::Error {
    invalid(format!("the client has not asked for one ({error})"))
}
