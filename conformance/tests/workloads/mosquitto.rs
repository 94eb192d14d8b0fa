//! A Mosquitto of the test's own.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use keelmq_conformance::client::Client;
use keelmq_conformance::wire::{Connect, Version};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::net::TcpSocket;

pub struct Mosquitto {
    pub address: SocketAddr,
    child: Child,
    folder: TempDir,
    /// Bound but not listening: Mosquitto can take it, and nothing else is given it.
    _port: TcpSocket,
}

impl Mosquitto {
    /// `more` is added to its configuration. It has no inflight limit, past which Mosquitto 2.0
    /// drops QoS 2 messages and reorders deliveries.
    pub fn start(more: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let port = TcpSocket::new_v4().unwrap();
        port.set_reuseaddr(true).unwrap();
        port.bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
        let address = port.local_addr().unwrap();
        // Started by root, it would otherwise become a user who cannot write to the folder.
        let config = format!(
            "listener {} 127.0.0.1\nallow_anonymous true\nuser root\nset_tcp_nodelay true\n\
             max_inflight_messages 0\nmax_queued_messages 10000000\n{more}\n",
            address.port()
        );
        fs::write(folder.path().join("config"), config).unwrap();
        Self { address, child: spawn(&folder, address), folder, _port: port }
    }

    pub fn url(&self) -> String {
        format!("mqtt://{}", self.address)
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn restart_after(&mut self, signal: Signal) {
        self.signal(signal);
        self.child.wait().unwrap();
        self.child = spawn(&self.folder, self.address);
    }

    /// The ids that have asked for a persistent session since it last started.
    pub fn persistent_clients(&self) -> BTreeSet<String> {
        let log = fs::read_to_string(self.folder.path().join("log")).unwrap();
        let id = |line: &str| Some(line.split_once(" as ")?.1.split_once(' ')?.0.to_owned());
        log.lines().filter(|line| line.contains(", c0,")).filter_map(id).collect()
    }

    pub async fn has_session(&self, client_id: &str) -> bool {
        let connect = Connect::new(Version::V311, client_id).persistent(1);
        let client = Client::connect(&self.url().parse().unwrap(), connect).await.unwrap();
        client.connack.session_present
    }
}

impl Drop for Mosquitto {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

fn spawn(folder: &TempDir, address: SocketAddr) -> Child {
    let program = which::which("mosquitto").unwrap_or_else(|_| "/usr/sbin/mosquitto".into());
    let mut command = Command::new(program);
    command.args(["-c", "config"]).current_dir(folder);
    command.stderr(File::create(folder.path().join("log")).unwrap());
    let child = command.spawn().expect("these tests need Mosquitto");
    wait_until("Mosquitto listens", || TcpStream::connect(address).is_ok());
    child
}

pub fn wait_until(what: &str, condition: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}
