//! A proxy that makes a sound broker misbehave.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::thread;

use keelmq_conformance::wire::frame_length;

pub const PUBLISH: u8 = 3;
pub const PUBACK: u8 = 4;
pub const PUBCOMP: u8 = 7;

pub enum Fate {
    Pass,
    Drop,
    Repeat,
    /// Closes the connection instead.
    Cut,
}

/// Decides on a packet from the broker, given its type and how many of that type came before it on
/// the connection.
pub type Rule = fn(u8, usize) -> Fate;

/// Returns the proxy's URL.
pub fn start(broker: SocketAddr, rule: Rule) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("mqtt://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for client in listener.incoming().map_while(Result::ok) {
            thread::spawn(move || serve(&client, &TcpStream::connect(broker)?, rule));
        }
    });
    url
}

fn serve(client: &TcpStream, broker: &TcpStream, rule: Rule) -> io::Result<()> {
    client.set_nodelay(true)?;
    broker.set_nodelay(true)?;
    // Each direction ends with an error or the end of its stream, and either closes the other.
    thread::scope(|scope| {
        scope.spawn(|| (io::copy(&mut &*client, &mut &*broker), broker.shutdown(Shutdown::Write)));
        let _ = tamper(broker, client, rule);
        let _ = client.shutdown(Shutdown::Both);
        // If a write fails amid its resends, Mosquitto forgets PUBRECs and repeats those messages.
        io::copy(&mut &*broker, &mut io::sink()).map(drop)
    })
}

fn tamper(mut broker: &TcpStream, mut client: &TcpStream, rule: Rule) -> io::Result<()> {
    let (mut pending, mut buffer, mut counts) = (Vec::new(), [0; 4096], [0; 16]);
    while let read @ 1.. = broker.read(&mut buffer)? {
        pending.extend(&buffer[..read]);
        while let Some(length) = frame_length(&pending).unwrap().filter(|&n| n <= pending.len()) {
            let packet: Vec<_> = pending.drain(..length).collect();
            let kind = packet[0] >> 4;
            match rule(kind, counts[usize::from(kind)]) {
                Fate::Pass => client.write_all(&packet)?,
                Fate::Drop => {}
                Fate::Repeat => client.write_all(&packet.repeat(2))?,
                Fate::Cut => return Ok(()),
            }
            counts[usize::from(kind)] += 1;
        }
    }
    Ok(())
}
