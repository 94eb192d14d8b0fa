//! An upstream with the limits that a test gives it. It runs on a thread of its own.

use std::collections::VecDeque;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use keelmq_conformance::wire::{
    Ack, Connack, Connect, Packet, Properties, Property, Publish, Reason, Suback, Version,
    frame_length,
};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_rustls::TlsAcceptor;

use crate::harness::{eventually, number};

const SECOND: Duration = Duration::from_secs(1);
const BRIDGE_BIT: u8 = 0x80;

pub struct StandIn {
    pub address: SocketAddr,
    state: Arc<Mutex<State>>,
    /// A message for the link, or `None` to cut it.
    orders: watch::Sender<Option<Publish>>,
}

/// How it turns a packet down.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Ignore,
    HangUp,
    /// In a CONNACK or a PUBACK.
    Code(u8),
    Disconnect(u8),
}

/// How it counts publishes.
#[derive(Clone, Copy, Debug)]
pub enum Meter {
    /// No second holds more than the rate.
    Window,
    /// A second's worth can be saved up.
    Bucket,
}

type Judge = Box<dyn FnMut(&Packet) -> Option<Verdict> + Send>;

#[derive(Default)]
pub struct Rules {
    pub judge: Option<Judge>,
    /// For an MQTT 5 CONNACK.
    pub announces: Vec<Property>,
    pub hangs_up_on_bridge_bit: bool,
    /// It hangs up on a CONNECT that follows another within a second.
    pub limits_connects: bool,
    pub publish_rate: Option<(u32, Meter, Verdict)>,
    /// It hangs up on more SUBSCRIBEs than this on one link.
    pub max_subscribes: Option<usize>,
    /// Pings are answered at once.
    pub ack_delay: Duration,
    /// After each read of up to 4 kB.
    pub read_pause: Duration,
    /// A client has to name its host with SNI.
    pub tls: Option<TlsAcceptor>,
}

#[derive(Default)]
pub struct State {
    pub rules: Rules,
    pub attempts: Vec<Connect>,
    /// The CONNECTs that it has accepted.
    pub links: Vec<Connect>,
    pub taken: Vec<Publish>,
    pub over_rate: usize,
    /// With their QoS.
    pub filters: Vec<(String, u8)>,
    has_session: bool,
    last_connect: Option<Instant>,
}

/// One connection.
struct Peer {
    version: Version,
    subscribes: usize,
    /// The times of the publishes that count against the rate.
    published: VecDeque<Instant>,
    bucket_empty_at: Instant,
    /// In order of time.
    delayed: VecDeque<(Instant, Packet)>,
}

impl Rules {
    pub fn judging(judge: impl FnMut(&Packet) -> Option<Verdict> + Send + 'static) -> Self {
        Self { judge: Some(Box::new(judge)), ..Self::default() }
    }
}

impl StandIn {
    pub fn start(rules: Rules) -> Self {
        let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        listener.set_nonblocking(true).unwrap();
        let state = Arc::new(Mutex::new(State { rules, ..State::default() }));
        let (orders, mut end) = watch::channel(None);
        let stand_in = Self { address: listener.local_addr().unwrap(), state, orders };
        let (state, orders) = (stand_in.state.clone(), end.clone());
        let serve = async move {
            let listener = TcpListener::from_std(listener).unwrap();
            let accept = async {
                while let Ok((tcp, _)) = listener.accept().await {
                    tokio::spawn(pick_up(tcp, state.clone(), orders.clone()));
                }
            };
            tokio::select! {
                () = accept => {}
                _ = end.wait_for(|_| false) => {}
            }
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        std::thread::spawn(move || runtime.block_on(serve));
        stand_in
    }

    /// A `[[bridges]]` section that leads here, with the default delays.
    pub fn bridge(&self, more: &str) -> String {
        format!("[[bridges]]\nname = 'hub'\nurl = 'mqtt://{}'\n{more}\n", self.address)
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn send(&self, message: Publish) {
        self.orders.send_replace(Some(message));
    }

    pub fn cut(&self) {
        self.orders.send_replace(None);
    }

    pub async fn until(&self, what: &str, is_so: impl Fn(&State) -> bool) {
        eventually(what, async || {
            let state = self.state();
            is_so(&state).then_some(()).ok_or((state.attempts.len(), state.taken.len()))
        })
        .await;
    }

    /// Waits until it has taken the numbers below `count` on `topic`, and returns what it has taken
    /// there. Only the time from one message to the next is limited.
    pub async fn numbers(&self, topic: &str, count: usize) -> Vec<Publish> {
        for wanted in 0..count {
            let is_it = |it: &Publish| it.topic == topic && number(it) == wanted;
            self.until(&format!("message {wanted}"), |it| it.taken.iter().rev().any(is_it)).await;
        }
        self.state().taken.iter().filter(|it| it.topic == topic).cloned().collect()
    }
}

async fn pick_up(
    tcp: TcpStream,
    state: Arc<Mutex<State>>,
    mut orders: watch::Receiver<Option<Publish>>,
) -> io::Result<()> {
    orders.mark_unchanged();
    tcp.set_nodelay(true)?;
    let Some(tls) = state.lock().unwrap().rules.tls.clone() else {
        return serve(tcp, &state, orders).await;
    };
    let stream = tls.accept(tcp).await?;
    stream.get_ref().1.server_name().ok_or(io::ErrorKind::InvalidData)?;
    serve(stream, &state, orders).await
}

async fn serve(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    state: &Mutex<State>,
    mut orders: watch::Receiver<Option<Publish>>,
) -> io::Result<()> {
    let (mut peer, mut input, mut buffer) = (Peer::new(), Vec::new(), [0; 4096]);
    loop {
        let (mut output, mut goes_on) = (Vec::new(), true);
        let due = peer.delayed.front().map_or(Instant::now() + SECOND, |(at, _)| *at);
        tokio::select! {
            read = stream.read(&mut buffer) => {
                let len @ 1.. = read? else { return Ok(()) };
                input.extend(&buffer[..len]);
                goes_on = peer.take(&mut input, &mut state.lock().unwrap(), &mut output);
            }
            () = sleep_until(due) => {}
            _ = orders.changed() => {
                let Some(message) = orders.borrow().clone() else { return Ok(()) };
                output.push(message.into());
            }
        }
        while let Some((_, ack)) = peer.delayed.pop_front_if(|(at, _)| *at <= Instant::now()) {
            output.push(ack);
        }
        stream
            .write_all(&Vec::from_iter(output.iter().flat_map(|it| it.encode(peer.version))))
            .await?;
        stream.flush().await?;
        if !goes_on {
            // Unread input would turn the close into a reset, which may overtake the last packets.
            stream.shutdown().await?;
            return tokio::io::copy(&mut stream, &mut tokio::io::sink()).await.map(drop);
        }
        let pause = state.lock().unwrap().rules.read_pause;
        if !pause.is_zero() {
            sleep(pause).await;
        }
    }
}

impl Peer {
    fn new() -> Self {
        let (subscribes, published, delayed) = Default::default();
        Self {
            version: Version::V5,
            subscribes,
            published,
            bucket_empty_at: Instant::now(),
            delayed,
        }
    }

    /// Takes the whole packets out of `input`. Returns whether the connection goes on.
    fn take(&mut self, input: &mut Vec<u8>, state: &mut State, output: &mut Vec<Packet>) -> bool {
        while let Some(len) = frame_length(input).unwrap().filter(|len| *len <= input.len()) {
            let mut frame = Vec::from_iter(input.drain(..len));
            let has_bridge_bit = clear_bridge_bit(&mut frame);
            let packet = Packet::decode(&frame, self.version).unwrap();
            match (self.judge(&packet, has_bridge_bit, state), packet) {
                (_, Packet::Disconnect(_)) | (Some(Verdict::HangUp), _) => return false,
                (None, packet) => self.accept(packet, state, output),
                (Some(Verdict::Ignore), _) => {}
                (Some(Verdict::Code(code)), Packet::Publish(it)) => {
                    let ack = Ack::new(it.id).reason(code);
                    output.push(if it.qos == 2 {
                        Packet::Pubrec(ack)
                    } else {
                        Packet::Puback(ack)
                    });
                }
                (Some(Verdict::Code(reason)), _) => {
                    output.push(Connack { reason, ..Connack::default() }.into());
                    return false;
                }
                (Some(Verdict::Disconnect(code)), _) => {
                    output.extend(self.delayed.drain(..).map(|(_, ack)| ack));
                    output.push(Packet::Disconnect(Reason::new(code)));
                    return false;
                }
            }
        }
        true
    }

    fn judge(
        &mut self,
        packet: &Packet,
        has_bridge_bit: bool,
        state: &mut State,
    ) -> Option<Verdict> {
        let (rules, now) = (&mut state.rules, Instant::now());
        let is_over_limit = match packet {
            Packet::Connect(connect) => {
                self.version = connect.version;
                state.attempts.push(Connect::clone(connect));
                let is_early = state.last_connect.replace(now).is_some_and(|at| now < at + SECOND);
                (is_early && rules.limits_connects)
                    || (has_bridge_bit && rules.hangs_up_on_bridge_bit)
            }
            Packet::Subscribe(_) => {
                self.subscribes += 1;
                rules.max_subscribes.is_some_and(|max| self.subscribes > max)
            }
            _ => false,
        };
        if let (Packet::Publish(_), Some((rate, meter, verdict))) = (packet, rules.publish_rate)
            && !self.charge(rate, meter, now)
        {
            state.over_rate += 1;
            return Some(verdict);
        }
        is_over_limit.then_some(Verdict::HangUp).or_else(|| rules.judge.as_mut()?(packet))
    }

    /// Returns whether one more publish is within the rate.
    fn charge(&mut self, rate: u32, meter: Meter, now: Instant) -> bool {
        self.published.retain(|at| now < *at + SECOND);
        let empty_at = self.bucket_empty_at.max(now) + SECOND / rate;
        let has_room = match meter {
            Meter::Window => self.published.len() < rate as usize,
            Meter::Bucket => empty_at <= now + SECOND,
        };
        if has_room {
            self.published.push_back(now);
            self.bucket_empty_at = empty_at;
        }
        has_room
    }

    fn accept(&mut self, packet: Packet, state: &mut State, output: &mut Vec<Packet>) {
        match packet {
            Packet::Connect(connect) => {
                let had_session = std::mem::replace(&mut state.has_session, !connect.clean_start);
                let session_present = had_session && !connect.clean_start;
                let properties = Properties(state.rules.announces.clone());
                output.push(Connack { session_present, reason: 0, properties }.into());
                state.links.push(*connect);
            }
            Packet::Publish(message) => {
                let (ack, due) = (Ack::new(message.id), Instant::now() + state.rules.ack_delay);
                match message.qos {
                    0 => {}
                    1 => self.delayed.push_back((due, Packet::Puback(ack))),
                    _ => self.delayed.push_back((due, Packet::Pubrec(ack))),
                }
                state.taken.push(message);
            }
            Packet::Subscribe(it) => {
                let granted = it.filters.into_iter().map(|(filter, options)| (filter, options & 3));
                let reasons = granted.clone().map(|(_, qos)| qos).collect();
                output.push(Packet::Suback(Suback { id: it.id, reasons, ..Suback::default() }));
                state.filters.extend(granted);
            }
            Packet::Pubrel(ack) => output.push(Packet::Pubcomp(ack)),
            Packet::Pingreq => output.push(Packet::Pingresp),
            _ => {}
        }
    }
}

/// Returns whether `frame` is a CONNECT that had it.
fn clear_bridge_bit(frame: &mut [u8]) -> bool {
    let name = frame.windows(4).position(|it| it == b"MQTT").filter(|_| frame[0] == 0x10);
    let Some(level) = name.map(|at| &mut frame[at + 4]) else { return false };
    std::mem::replace(level, *level & !BRIDGE_BIT) & BRIDGE_BIT != 0
}

/// Whether a broker needs QoS 2 for it.
pub fn needs_qos2(packet: &Packet) -> bool {
    match packet {
        Packet::Publish(it) => it.qos == 2,
        Packet::Subscribe(it) => it.filters.iter().any(|(_, options)| options & 3 == 2),
        other => matches!(other, Packet::Pubrel(_)),
    }
}

pub fn is_retained(packet: &Packet) -> bool {
    matches!(packet, Packet::Publish(it) if it.retain)
}

/// Whether it is a CONNECT of which `is_so` holds.
pub fn connects(packet: &Packet, is_so: impl Fn(&Connect) -> bool) -> bool {
    matches!(packet, Packet::Connect(it) if is_so(it))
}
