//! A Mosquitto that stores its state, and the import of that.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Child;

use keelmq_conformance::client::Client;
use keelmq_conformance::wire::Connect;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::net::{TcpSocket, TcpStream};

use crate::harness::{Broker, PATIENCE, Setup, command, eventually, reserve_port};

pub const STORING: &str = "allow_anonymous true\npersistence true\nmax_queued_messages 1000000";

pub const NOT_AUTHORIZED: u8 = 0x87;

pub struct Source {
    pub address: SocketAddr,
    folder: TempDir,
    process: Option<Child>,
    _port: TcpSocket,
}

impl Source {
    /// `more` follows its listener. Relative paths start at its folder, where it stores its state.
    pub fn prepare(more: &str) -> Self {
        let (folder, (_port, address)) = (tempfile::tempdir().unwrap(), reserve_port());
        let (port, location) = (address.port(), folder.path().display());
        // Started by root, it would otherwise become a user who cannot write to that folder.
        let config = format!(
            "user root\nset_tcp_nodelay true\npersistence_location {location}/\n\
             listener {port} 127.0.0.1\n{more}\n"
        );
        fs::write(folder.path().join("mosquitto.conf"), config).unwrap();
        Self { address, folder, process: None, _port }
    }

    pub async fn start(more: &str) -> Self {
        let mut source = Self::prepare(more);
        source.run("mosquitto").await;
        source
    }

    pub async fn run(&mut self, program: &str) {
        let mut mosquitto = command(program);
        mosquitto.env("PATH", format!("{}:/usr/sbin", std::env::var("PATH").unwrap()));
        mosquitto.args(["-c", "mosquitto.conf"]).current_dir(self.path(""));
        self.process =
            Some(mosquitto.stderr(File::create(self.path("log")).unwrap()).spawn().unwrap());
        eventually("Mosquitto to listen", async || TcpStream::connect(self.address).await).await;
    }

    /// With all of its listeners.
    pub async fn until_running(&self) {
        let log = || fs::read_to_string(self.path("log")).unwrap();
        eventually("Mosquitto to run", async || log().find(" running\n").ok_or_else(log)).await;
    }

    /// What `keelmq import` makes of its config, and the notes.
    pub fn imported_config(&self) -> (Setup, String) {
        let mut keelmq = command(env!("CARGO_BIN_EXE_keelmq"));
        keelmq.args(["import", "mosquitto.conf"]).current_dir(self.path(""));
        let output = keelmq.output().unwrap();
        assert!(output.status.success(), "{output:?}");
        let [toml, notes] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        (Setup::new(&toml), notes)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub async fn connect(&self, connect: Connect) -> Client {
        let target = format!("mqtt://{}", self.address).parse().unwrap();
        let mut client = Client::connect(&target, connect).await.unwrap();
        client.timeout = PATIENCE;
        client
    }

    pub async fn subscribe_and_leave(&self, connect: Connect, filter: &str, qos: u8) {
        let mut client = self.connect(connect).await;
        client.subscribe(filter, qos).await.unwrap();
        client.disconnect().await.unwrap();
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(self.process.as_ref().unwrap()), signal).unwrap();
    }

    /// Returns the path of its `mosquitto.db`.
    pub async fn stop(&mut self) -> PathBuf {
        self.signal(Signal::TERM);
        let process = self.process.as_mut().unwrap();
        eventually("Mosquitto to exit", async || process.try_wait().unwrap().ok_or("it runs"))
            .await;
        self.path("mosquitto.db")
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        if let Some(process) = &mut self.process {
            _ = process.kill();
            _ = process.wait();
        }
    }
}

/// What `keelmq import --data` has printed.
#[derive(Debug)]
pub struct Said {
    pub summary: String,
    pub warnings: Vec<String>,
}

impl Said {
    pub fn count(&self, name: &str) -> usize {
        let row = self.summary.lines().find_map(|line| line.trim().strip_prefix(name));
        row.unwrap().trim().parse().unwrap()
    }
}

/// An error is the last line of an import that has failed, and has left no data folder.
pub async fn import(setup: &Setup, file: &Path, more: &[&str]) -> Result<Said, String> {
    let output =
        setup.keelmq(&[&["import", "--data", file.to_str().unwrap()], more].concat()).await;
    let [summary, log] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    if output.status.success() {
        let warnings = log.lines().filter_map(|line| line.strip_prefix("warning: "));
        return Ok(Said { summary, warnings: warnings.map(String::from).collect() });
    }
    assert_eq!((output.status.code(), &*summary), (Some(1), ""), "{log}");
    assert!(!setup.data_dir().exists(), "{log}");
    Err(log.lines().last().unwrap().into())
}

/// Gives `ann` and `bob` their names as passwords, in the file `passwd`.
pub fn write_passwords(file: &Path) {
    fs::write(file, "").unwrap();
    for user in ["ann", "bob"] {
        let mut passwd = command("mosquitto_passwd");
        assert!(passwd.arg("-b").arg(file).args([user, user]).output().unwrap().status.success());
    }
}

pub async fn is_admitted(broker: &Broker, connect: Connect) -> bool {
    let mut client = Client::open(&broker.target(), connect.version).await.unwrap();
    client.timeout = PATIENCE;
    client.handshake(connect).await.unwrap().reason == 0
}

/// Runs a command that a note has named.
pub fn shell(line: &str) {
    let programs = Path::new(env!("CARGO_BIN_EXE_keelmq")).parent().unwrap().display();
    let mut shell = command("sh");
    shell.env("PATH", format!("{programs}:{}", std::env::var("PATH").unwrap()));
    let output = shell.args(["-c", line]).output().unwrap();
    assert!(output.status.success(), "{line}: {output:?}");
}
