//! Opens a connection to another broker.

use std::io;

use tokio::net::TcpStream;

use super::stream::Stream;
use super::tls::{Connector, FileError};
use super::websocket;
use crate::config::{ClientTls, Transport, Url};

pub fn load_connector(tls: &ClientTls) -> Result<Connector, FileError> {
    Connector::load(tls, "tls.ca_file")
}

/// The files of `tls` are read each time, so that a renewed certificate is picked up.
pub async fn dial(url: &Url, tls: &ClientTls) -> io::Result<Stream> {
    let host = url.host.trim_matches(['[', ']']);
    let tcp = TcpStream::connect((host, url.port)).await?;
    tcp.set_nodelay(true)?;
    let mut stream: Stream = if url.is_tls {
        let tls = tls.clone();
        let connector = tokio::task::spawn_blocking(move || load_connector(&tls)).await?;
        Box::pin(connector.map_err(io::Error::other)?.connect(host, tcp).await?)
    } else {
        Box::pin(tcp)
    };
    if url.transport == Transport::WebSocket {
        stream = websocket::connect(stream, url).await?;
    }
    Ok(stream)
}
