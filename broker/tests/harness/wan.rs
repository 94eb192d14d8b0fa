//! A bad uplink: a TCP proxy that delays, cuts and goes silent. It runs on a thread of its own.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until};

pub struct Wan {
    pub address: SocketAddr,
    /// Each change ends the connections that there are, with all that is on its way.
    weather: watch::Sender<Weather>,
    attempts: Arc<AtomicUsize>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Weather {
    Up,
    /// Connections are closed.
    Down,
    /// Connections stay open, and nothing crosses.
    Silent,
}

impl Wan {
    pub fn start(to: SocketAddr, round_trip: Duration, weather: Weather) -> Self {
        let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        listener.set_nonblocking(true).unwrap();
        let (weather, forecast) = watch::channel(weather);
        let wan =
            Self { address: listener.local_addr().unwrap(), weather, attempts: Arc::default() };
        let attempts = wan.attempts.clone();
        let serve = async move {
            let (listener, mut end) = (TcpListener::from_std(listener).unwrap(), forecast.clone());
            let accept = async {
                while let Ok((near, _)) = listener.accept().await {
                    attempts.fetch_add(1, Ordering::Relaxed);
                    tokio::spawn(carry(near, to, round_trip / 2, forecast.clone()));
                }
            };
            tokio::select! {
                () = accept => {}
                _ = end.wait_for(|_| false) => {}
            }
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        std::thread::spawn(move || runtime.block_on(serve));
        wan
    }

    pub fn set(&self, weather: Weather) {
        self.weather.send_replace(weather);
    }

    /// Ends the connections, and takes new ones.
    pub fn cut(&self) {
        self.set(Weather::Up);
    }

    /// How many connections have been made to it.
    pub fn attempts(&self) -> usize {
        self.attempts.load(Ordering::Relaxed)
    }
}

async fn carry(
    near: TcpStream,
    to: SocketAddr,
    delay: Duration,
    mut sky: watch::Receiver<Weather>,
) {
    let weather = *sky.borrow_and_update();
    let mut kept_open = None;
    if weather == Weather::Up {
        let Ok(far) = TcpStream::connect(to).await else { return };
        _ = (near.set_nodelay(true), far.set_nodelay(true));
        let (near, far) = kept_open.insert((near.into_split(), far.into_split()));
        let both = async {
            tokio::join!(pass(&mut near.0, &mut far.1, delay), pass(&mut far.0, &mut near.1, delay))
        };
        tokio::select! {
            _ = both => return,
            _ = sky.changed() => {}
        }
    }
    _ = sky.wait_for(|weather| *weather != Weather::Silent).await;
}

async fn pass(from: &mut OwnedReadHalf, to: &mut OwnedWriteHalf, delay: Duration) {
    let (sender, mut on_the_way) = mpsc::channel(4096);
    let read = async move {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(len @ 1..) = from.read(&mut buffer).await {
            _ = sender.send((Instant::now() + delay, buffer[..len].to_vec())).await;
        }
    };
    let write = async {
        while let Some((due, bytes)) = on_the_way.recv().await {
            if due > Instant::now() {
                sleep_until(due).await;
            }
            _ = to.write_all(&bytes).await;
        }
        _ = to.shutdown().await;
    };
    tokio::join!(read, write);
}
