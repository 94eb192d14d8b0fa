//! Asks a server to open a WebSocket (RFC 6455, section 4.1).

use std::io;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tungstenite::client::IntoClientRequest;
use tungstenite::handshake::client::{Response, generate_request};
use tungstenite::handshake::derive_accept_key;
use tungstenite::handshake::machine::TryParse;
use tungstenite::http::header::{SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_PROTOCOL};
use tungstenite::http::{HeaderValue, StatusCode};

use crate::config::Url;
use crate::transport::stream::{Stream, invalid};

const MAX_RESPONSE_BYTES: usize = 32 << 10;

pub async fn request(stream: &mut Stream, url: &Url) -> io::Result<()> {
    let is_usual_port = url.port == if url.is_tls { 443 } else { 80 };
    let port = if is_usual_port { String::new() } else { format!(":{}", url.port) };
    let address = format!("ws://{}{port}{}", url.host, url.path);
    let mut request = address.into_client_request().map_err(failed)?;
    // MQTT-6.0.0-3
    request.headers_mut().insert(SEC_WEBSOCKET_PROTOCOL, HeaderValue::from_static("mqtt"));
    let (bytes, key) = generate_request(request).map_err(failed)?;
    stream.write_all(&bytes).await?;
    stream.flush().await?;

    let response = read_response(stream).await?;
    if response.status() != StatusCode::SWITCHING_PROTOCOLS {
        return Err(failed(format!("the server has answered {}", response.status())));
    }
    let accept = response.headers().get(SEC_WEBSOCKET_ACCEPT);
    if accept.is_none_or(|accept| *accept != *derive_accept_key(key.as_bytes())) {
        return Err(failed("the server's Sec-WebSocket-Accept is wrong"));
    }
    Ok(())
}

/// A byte at a time, so that no frame is read with it.
async fn read_response(stream: &mut Stream) -> io::Result<Response> {
    let mut bytes = Vec::new();
    while bytes.len() < MAX_RESPONSE_BYTES {
        bytes.push(stream.read_u8().await.map_err(failed)?);
        if bytes.ends_with(b"\n")
            && let Some((_, response)) = Response::try_parse(&bytes).map_err(failed)?
        {
            return Ok(response);
        }
    }
    Err(failed("the response exceeds 32 KiB"))
}

fn failed(cause: impl std::fmt::Display) -> io::Error {
    invalid(format!("WebSocket: {cause}"))
}
