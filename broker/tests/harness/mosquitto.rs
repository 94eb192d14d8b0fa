//! A Mosquitto of the test's own.

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::process::Stdio;

use keelmq_conformance::client::Client;
use keelmq_conformance::wire::Connect;
use tempfile::TempDir;
use tokio::net::{TcpSocket, TcpStream};
use tokio::process::{Child, Command};

use super::{PATIENCE, command, eventually};

/// Dropping it kills the process. It stores nothing.
pub struct Mosquitto {
    pub address: SocketAddr,
    process: Child,
    folder: TempDir,
    _port: TcpSocket,
}

/// Bound but not listening: a server can take it, and nothing else is given it.
pub fn reserve_port() -> (TcpSocket, SocketAddr) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
    let address = socket.local_addr().unwrap();
    (socket, address)
}

impl Mosquitto {
    /// `more` follows a listener that takes anyone.
    pub async fn start(more: &str) -> Self {
        let (folder, (_port, address)) = (tempfile::tempdir().unwrap(), reserve_port());
        // Started by root, it would otherwise become a user who cannot read the test's files.
        let config = format!(
            "listener {} 127.0.0.1\nallow_anonymous true\nuser root\nset_tcp_nodelay true\n\
             max_queued_messages 10000000\n{more}\n",
            address.port()
        );
        fs::write(folder.path().join("config"), config).unwrap();
        Self { address, process: spawn(&folder, address).await, folder, _port }
    }

    /// Runs one on a whole config file in `folder`, until the child is dropped. An error is the log
    /// of one that has refused to start.
    pub async fn run(folder: &Path, config: &str) -> Result<Child, String> {
        let mut process = launch(folder, config);
        let log = || fs::read_to_string(folder.join("log")).unwrap();
        let is_running = eventually("Mosquitto to run or exit", async || {
            let has_exited = process.try_wait().unwrap().is_some();
            if has_exited || log().contains(" running\n") { Ok(!has_exited) } else { Err(log()) }
        });
        if is_running.await { Ok(process) } else { Err(log()) }
    }

    pub async fn kill(&mut self) {
        self.process.kill().await.unwrap();
    }

    /// Starts one that has been killed, with no sessions and no retained messages.
    pub async fn resume(&mut self) {
        self.process = spawn(&self.folder, self.address).await;
    }

    pub async fn connect(&self, connect: Connect) -> Client {
        let target = format!("mqtt://{}", self.address).parse().unwrap();
        let mut client = Client::connect(&target, connect).await.unwrap();
        client.timeout = PATIENCE;
        client
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap()
    }
}

async fn spawn(folder: &TempDir, address: SocketAddr) -> Child {
    let process = launch(folder.path(), "config");
    eventually("Mosquitto to listen", async || TcpStream::connect(address).await).await;
    process
}

fn launch(folder: &Path, config: &str) -> Child {
    let mut mosquitto = Command::from(command("mosquitto"));
    mosquitto.env("PATH", format!("{}:/usr/sbin", std::env::var("PATH").unwrap()));
    mosquitto.args(["-c", config]).current_dir(folder).stdout(Stdio::null());
    mosquitto.stderr(File::create(folder.join("log")).unwrap());
    mosquitto.kill_on_drop(true).spawn().unwrap()
}
