//! A temporary folder with a config file, and the ports that the file names.

use std::ffi::OsString;
use std::fs;
use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};

use tempfile::TempDir;
use tokio::net::TcpSocket;
use toml::{Table, Value};

use super::{Broker, PATIENCE, command};

const KEELMQ: &str = env!("CARGO_BIN_EXE_keelmq");

pub struct Setup {
    /// A program and its arguments that go before `keelmq run`. It must keep the process id.
    pub launcher: Vec<OsString>,
    folder: TempDir,
    config: Table,
    /// Bound but not listening: the broker can take these ports, and nothing else is given them
    /// while it restarts.
    ports: Vec<TcpSocket>,
}

impl Setup {
    /// See [`Setup::configure`].
    pub fn new(toml: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let mut setup = Self { launcher: vec![], folder, config: Table::new(), ports: vec![] };
        setup.configure(toml);
        setup
    }

    /// Replaces the config file. The harness adds a listener if there is none, a `bind` to each
    /// listener and to `[admin]`, and JSON logs. A listener keeps the port of its position.
    pub fn configure(&mut self, toml: &str) {
        let mut config: Table = toml.parse().unwrap();
        let mut default = |section: &str, key: &str, value: String| {
            let section = config.entry(section).or_insert(Table::new().into());
            section.as_table_mut().unwrap().entry(key).or_insert(value.into());
        };
        default("node", "data_dir", "data".into());
        default("log", "format", "json".into());
        default("admin", "bind", self.port(0).to_string());
        let listeners = config.entry("listeners").or_insert(vec![Table::new()].into());
        for (index, listener) in listeners.as_array_mut().unwrap().iter_mut().enumerate() {
            let bind = Value::from(self.port(1 + index).to_string());
            listener.as_table_mut().unwrap().entry("bind").or_insert(bind);
        }
        self.write("keelmq.toml", config.to_string());
        self.config = config;
    }

    pub async fn start(self) -> Broker {
        let mut broker = Broker::stopped(self);
        broker.resume().await;
        broker
    }

    /// A path in the config file's folder, where relative paths in the config start.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Replaces a file in that folder in one step.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        fs::write(self.path("draft"), contents).unwrap();
        fs::rename(self.path("draft"), self.path(name)).unwrap();
        self.path(name)
    }

    pub fn data_dir(&self) -> PathBuf {
        self.path(self.config["node"]["data_dir"].as_str().unwrap())
    }

    pub fn token_file(&self) -> PathBuf {
        match self.config["admin"].get("token_file") {
            Some(file) => self.path(file.as_str().unwrap()),
            None => self.data_dir().join("admin.token"),
        }
    }

    /// The address of the listener at `index` in the config.
    pub fn address(&self, index: usize) -> SocketAddr {
        let bind = self.config["listeners"][index]["bind"].as_str().unwrap();
        bind.replace("localhost", "127.0.0.1").parse().unwrap()
    }

    /// The URL of the listener at `index`: `mqtt://`, `mqtts://`, `ws://` or `wss://`.
    pub fn url(&self, index: usize) -> String {
        let listener = &self.config["listeners"][index];
        let is_websocket = listener.get("transport").and_then(Value::as_str) == Some("websocket");
        let scheme = if is_websocket { "ws" } else { "mqtt" };
        let secure = if listener.get("tls").is_some() { "s" } else { "" };
        format!("{scheme}{secure}://{}", self.address(index))
    }

    pub fn admin_address(&self) -> SocketAddr {
        self.config["admin"]["bind"].as_str().unwrap().parse().unwrap()
    }

    /// `keelmq ARGS -c FILE`.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut keelmq = command(KEELMQ);
        keelmq.args(args).arg("-c").arg(self.path("keelmq.toml"));
        keelmq
    }

    /// Runs `keelmq ARGS -c FILE` to its end.
    pub async fn keelmq(&self, args: &[&str]) -> Output {
        let output = tokio::process::Command::from(self.command(args)).kill_on_drop(true).output();
        let output = tokio::time::timeout(PATIENCE, output).await;
        output.unwrap_or_else(|_| panic!("keelmq {args:?} did not exit")).unwrap()
    }

    /// `keelmq passwd passwd ARGS`, with `input` on standard input.
    pub fn passwd(&self, args: &[&str], input: &str) -> Output {
        let mut command = self.command(&[&["passwd", "passwd"], args].concat());
        command.current_dir(self.path("")).stdin(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        // It may not ask for a password at all.
        _ = child.stdin.take().unwrap().write_all(input.as_bytes());
        child.wait_with_output().unwrap()
    }

    /// What `keelmq run` says when it refuses to start, as it must.
    pub async fn refusal(&self) -> String {
        let output = self.keelmq(&["run"]).await;
        assert_eq!(output.status.code(), Some(1), "{output:?}");
        String::from_utf8(output.stderr).unwrap()
    }

    pub(super) fn run_command(&self) -> Command {
        let mut run = command("env");
        run.args(&self.launcher).args([KEELMQ, "run", "-c"]).arg(self.path("keelmq.toml"));
        run
    }

    fn port(&mut self, index: usize) -> SocketAddr {
        while self.ports.len() <= index {
            let socket = TcpSocket::new_v4().unwrap();
            socket.set_reuseaddr(true).unwrap();
            socket.bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
            self.ports.push(socket);
        }
        self.ports[index].local_addr().unwrap()
    }
}
