//! Clients that never finish a packet, or never begin one. Each returns when it is dropped.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::context::{Load, SECOND};
use super::large::largest_payload;
use crate::client::Client;
use crate::overload::Result;
use crate::overload::state::clean;
use crate::wire::{Packet, Property, Publish, Version};

/// The client copies what it sends, and must not hold 16 MiB for each upload.
const PIECE_BYTES: usize = 64 * 1024;

pub async fn uploads(load: &Load<'_>) -> Result<()> {
    let message = Publish::new(load.topic(), largest_payload()).qos(1).id(1);
    let packet = Packet::from(message).encode(Version::V5);
    let upload = async |_| stall(load, load.client().await?, &packet).await;
    load.misbehave(load.repeat(load.count, SECOND, upload)).await
}

pub async fn connects(load: &Load<'_>) -> Result<()> {
    let padding = Property::user("padding", "x".repeat(65_000));
    let connect = (0..16).fold(clean(""), |connect, _| connect.with(padding.clone()));
    let packet = Packet::from(connect).encode(Version::V5);
    let connect = async |_| stall(load, load.dialer.open().await?, &packet).await;
    load.misbehave(load.repeat(load.count, SECOND, connect)).await
}

async fn stall(load: &Load<'_>, mut client: Client, packet: &[u8]) -> Result<()> {
    load.add("begun", 1);
    // A broker may stop reading, and the client then holds on to the part that it has sent.
    client.timeout += load.state.duration;
    for piece in packet[..packet.len() - 1].chunks(PIECE_BYTES) {
        client.send(piece.to_vec()).await?;
    }
    load.add("sent but for a byte", 1);
    load.hold(client).await
}

pub async fn trickles(load: &Load<'_>) -> Result<()> {
    let packet = Packet::from(clean("x".repeat(1000))).encode(Version::V5);
    let trickle = async |_| {
        let mut client = load.dialer.open().await?;
        load.add("opened", 1);
        for &byte in &packet {
            client.send(vec![byte]).await?;
            client.recv_within(SECOND).await?;
        }
        Ok(())
    };
    load.misbehave(load.repeat(load.count, SECOND, trickle)).await
}

pub async fn silent(load: &Load<'_>) -> Result<()> {
    let open = async |_| {
        let client = load.dialer.open().await?;
        load.add("opened", 1);
        load.hold(client).await
    };
    load.misbehave(load.repeat(load.count, SECOND, open)).await
}

/// They come from the same address as the health checks.
pub async fn idle_http(load: &Load<'_>) -> Result<()> {
    let open = async |index: usize| {
        let mut stream = TcpStream::connect(load.state.http[index % load.state.http.len()]).await?;
        load.add("opened", 1);
        if index % 2 == 1 {
            stream.write_all(b"GET /healthz HTTP/1.1\r\nHost: ").await?;
        }
        stream.read_to_end(&mut Vec::new()).await?;
        load.add("closed", 1);
        Ok(())
    };
    load.misbehave(load.repeat(load.count, SECOND / 10, open)).await
}

pub async fn garbage(load: &Load<'_>) -> Result<()> {
    let send = async |_| {
        let logs_in = fastrand::bool();
        let mut client = if logs_in { load.client().await } else { load.dialer.open().await }?;
        let mut bytes = vec![0; 512];
        fastrand::fill(&mut bytes);
        client.send(bytes).await?;
        load.add("sent", 1);
        Ok(client.hang_up().await?)
    };
    load.misbehave(load.repeat(load.count, SECOND / 10, send)).await
}
