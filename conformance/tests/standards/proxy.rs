//! Stands in front of a broker and breaks one rule.

use std::error::Error;
use std::net::SocketAddr;

use futures_util::{SinkExt, StreamExt};
use keelmq_conformance::wire::{Packet, Version, frame_length};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::handshake::server::{
    Callback, ErrorResponse, Request, Response,
};

type Outcome = Result<(), Box<dyn Error + Send + Sync>>;

/// An edit sees a packet that cannot be parsed as `Packet::Raw`.
#[derive(Clone, Copy)]
pub enum Fault {
    ToBroker(fn(&mut Packet)),
    ToClient(fn(&mut Packet)),
    /// Speaks WebSocket, and takes text frames like binary ones.
    TakesText,
}

/// Returns the proxy's URL. Unless `is_active`, it only forwards.
pub async fn start(broker: SocketAddr, fault: Fault, is_active: bool) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let scheme = if matches!(fault, Fault::TakesText) { "ws" } else { "mqtt" };
    let url = format!("{scheme}://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(serve(client, broker, fault, is_active));
        }
    });
    url
}

async fn serve(client: TcpStream, broker: SocketAddr, fault: Fault, is_active: bool) -> Outcome {
    let broker = TcpStream::connect(broker).await?;
    client.set_nodelay(true)?;
    broker.set_nodelay(true)?;
    match fault {
        Fault::TakesText => unframe(client, broker, is_active).await,
        Fault::ToBroker(edit) if is_active => relay(client, broker, edit, |_| {}).await,
        Fault::ToClient(edit) if is_active => relay(client, broker, |_| {}, edit).await,
        _ => relay(client, broker, |_| {}, |_| {}).await,
    }
}

async fn relay(
    mut client: TcpStream,
    mut broker: TcpStream,
    to_broker: fn(&mut Packet),
    to_client: fn(&mut Packet),
) -> Outcome {
    let (mut upward, mut downward, mut version) = (Vec::new(), Vec::new(), Version::V311);
    let mut client_is_open = true;
    loop {
        tokio::select! {
            read = client.read_buf(&mut upward), if client_is_open => {
                client_is_open = read? > 0;
                broker.write_all(&edited(&mut upward, &mut version, to_broker)?).await?;
                if !client_is_open {
                    broker.shutdown().await?;
                }
            }
            read = broker.read_buf(&mut downward) => {
                if read? == 0 {
                    return Ok(());
                }
                client.write_all(&edited(&mut downward, &mut version, to_client)?).await?;
            }
        }
    }
}

/// Takes the whole packets out of `input`. Those that `edit` leaves alone keep their bytes.
fn edited(
    input: &mut Vec<u8>,
    version: &mut Version,
    edit: fn(&mut Packet),
) -> Result<Vec<u8>, Box<dyn Error + Send + Sync>> {
    let mut output = Vec::new();
    while let Some(length) = frame_length(input)?.filter(|length| *length <= input.len()) {
        let frame: Vec<u8> = input.drain(..length).collect();
        let original = Packet::decode(&frame, *version).unwrap_or(Packet::Raw(frame.clone()));
        if let Packet::Connect(connect) = &original {
            *version = connect.version;
        }
        let mut packet = original.clone();
        edit(&mut packet);
        output.extend(if packet == original { frame } else { packet.encode(*version) });
    }
    Ok(output)
}

struct SelectMqtt;

impl Callback for SelectMqtt {
    fn on_request(self, _: &Request, mut response: Response) -> Result<Response, ErrorResponse> {
        response.headers_mut().insert("Sec-WebSocket-Protocol", "mqtt".parse().unwrap());
        Ok(response)
    }
}

async fn unframe(client: TcpStream, mut broker: TcpStream, takes_text: bool) -> Outcome {
    let mut client = tokio_tungstenite::accept_hdr_async(client, SelectMqtt).await?;
    loop {
        let mut downward = Vec::new();
        tokio::select! {
            frame = client.next() => match frame.transpose()? {
                Some(Message::Binary(bytes)) => broker.write_all(&bytes).await?,
                Some(Message::Text(text)) if takes_text => broker.write_all(text.as_bytes()).await?,
                _ => return Ok(()),
            },
            read = broker.read_buf(&mut downward) => match read? {
                0 => return Ok(()),
                _ => client.send(Message::binary(downward)).await?,
            },
        }
    }
}
