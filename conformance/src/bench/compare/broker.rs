//! Configuring, starting and stopping the brokers that are compared.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};
use std::{fmt, io};

use rustix::process::{Pid, Signal, kill_process};
use serde::Serialize;
use tempfile::TempDir;
use tokio::process::{Child, Command};
use tokio::time::{sleep, timeout};

use super::Bench;
use super::machine::pin_thread;
use super::tls::Identity;
use crate::bench::{Error, Scenario, Settings};
use crate::target::{Options, Target};

pub const START_TIMEOUT: Duration = Duration::from_secs(60);
const STOP_TIMEOUT: Duration = Duration::from_secs(10);
const LOG_FILE: &str = "broker.log";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Kind {
    KeelMQ,
    FlashMQ,
    Mosquitto,
    /// Three KeelMQ nodes with one copy of each shard.
    OneReplica,
    ThreeReplicas,
    /// KeelMQ with all clients in one tenant.
    Tenant,
    /// No broker, but the floor that the sockets set.
    Relay,
}

impl Kind {
    /// `None` for a single process.
    pub fn replicas(self) -> Option<u8> {
        match self {
            Self::OneReplica => Some(1),
            Self::ThreeReplicas => Some(3),
            Self::KeelMQ | Self::FlashMQ | Self::Mosquitto | Self::Tenant | Self::Relay => None,
        }
    }

    pub fn is_keelmq(self) -> bool {
        !matches!(self, Self::FlashMQ | Self::Mosquitto | Self::Relay)
    }

    /// KeelMQ keeps its defaults. The peers drop nothing, log nothing per client and store nothing.
    fn config(self, port: u16, admin_port: u16, tls: Option<&Identity>) -> String {
        let tls = tls.map_or_else(String::new, |Identity { cert, key, .. }| match self {
            Self::FlashMQ => format!("fullchain {}\nprivkey {}\n", cert.display(), key.display()),
            Self::Mosquitto => format!("certfile {}\nkeyfile {}\n", cert.display(), key.display()),
            _ => format!(", tls = {{ cert = {cert:?}, key = {key:?} }}"),
        });
        match self {
            Self::Relay => String::new(),
            Self::KeelMQ | Self::Tenant | Self::OneReplica | Self::ThreeReplicas => format!(
                "listeners = [{{ bind = \"127.0.0.1:{port}\"{tls} }}]\n\
                 admin.bind = \"127.0.0.1:{admin_port}\"\n\
                 node.data_dir = \"data\"\n"
            ),
            Self::FlashMQ => format!(
                "thread_count 1\n\
                 allow_anonymous true\n\
                 log_level warning\n\
                 max_qos_msg_pending_per_client 65535\n\
                 max_qos_bytes_pending_per_client 1073741824\n\
                 client_max_write_buffer_size 1073741824\n\
                 listen {{\n\
                 protocol mqtt\n\
                 inet_protocol ip4\n\
                 inet4_bind_address 127.0.0.1\n\
                 port {port}\n\
                 tcp_nodelay true\n\
                 {tls}}}\n"
            ),
            Self::Mosquitto => format!(
                "listener {port} 127.0.0.1\n\
                 allow_anonymous true\n\
                 log_type error\n\
                 log_type warning\n\
                 persistence false\n\
                 max_inflight_messages 65535\n\
                 max_queued_messages 1000000\n\
                 set_tcp_nodelay true\n\
                 {tls}"
            ),
        }
    }

    fn config_file(self) -> &'static str {
        if self.is_keelmq() { "keelmq.toml" } else { "broker.conf" }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OneReplica => f.pad("1 replica"),
            Self::ThreeReplicas => f.pad("3 replicas"),
            Self::Tenant => f.pad("in a tenant"),
            name => f.pad(&format!("{name:?}")),
        }
    }
}

#[derive(Serialize)]
pub struct Broker {
    #[serde(rename = "name")]
    pub kind: Kind,
    pub version: String,
    #[serde(skip)]
    pub program: PathBuf,
}

impl Broker {
    /// Asks the program for its version, which also shows that it runs.
    pub async fn inspect(kind: Kind, program: &OsStr) -> Result<Self, Error> {
        let cannot_run = |cause: &dyn fmt::Display| {
            Error::Setup(format!("cannot run {kind} at {}: {cause}", program.display()))
        };
        let program = which::which(program).map_err(|error| cannot_run(&error))?;
        let flag = if kind == Kind::Mosquitto { "-h" } else { "--version" };
        let mut command = Command::new(&program);
        let output = command.arg(flag).stdin(Stdio::null()).kill_on_drop(true).output();
        let output = timeout(START_TIMEOUT, output).await.map_err(|error| cannot_run(&error))?;
        let output = output.map_err(|error| cannot_run(&error))?;
        let text = String::from_utf8_lossy(&output.stdout);
        let version = text.split_whitespace().find(|word| word.starts_with(char::is_numeric));
        Ok(Self { kind, version: version.unwrap_or("(version unknown)").to_owned(), program })
    }

    /// This program itself.
    pub fn relay() -> Result<Self, Error> {
        let program = std::env::current_exe().map_err(Error::setup)?;
        Ok(Self { kind: Kind::Relay, version: env!("CARGO_PKG_VERSION").to_owned(), program })
    }

    pub fn title(&self) -> String {
        match self.kind {
            Kind::OneReplica | Kind::ThreeReplicas | Kind::Tenant | Kind::Relay => {
                self.kind.to_string()
            }
            _ => format!("{} {}", self.kind, self.version),
        }
    }

    /// Starts a new process with an empty folder, and waits until it listens.
    pub(super) async fn start(&self, bench: &Bench, more_config: &str) -> Result<Running, Error> {
        self.launch(bench, more_config, |command, _, config| {
            command.args(self.kind.is_keelmq().then_some("run")).arg("-c").arg(config);
        })
        .await
    }

    pub(super) async fn start_relay(
        &self,
        bench: &Bench,
        scenario: Scenario,
        settings: &Settings,
    ) -> Result<Running, Error> {
        let payload_bytes = settings.load(scenario).map_or(0, |load| load.payload_bytes);
        self.launch(bench, "", |command, address, _| {
            command.args(["relay", &address.to_string(), &scenario.to_string()]);
            command.args([settings.version_name(), payload_bytes.to_string()]);
            command.args(bench.tls.iter().flat_map(|tls| [&tls.cert, &tls.key]));
        })
        .await
    }

    /// `arguments` is given the address to listen on, and the config file.
    async fn launch(
        &self,
        bench: &Bench,
        more_config: &str,
        arguments: impl FnOnce(&mut Command, SocketAddr, &Path),
    ) -> Result<Running, Error> {
        let mut running = self.spawn(bench, more_config, arguments).map_err(|error| {
            Error::Setup(format!("cannot start {}: {error}", self.program.display()))
        })?;
        let start = Instant::now();
        while running.target.open().await.is_err() {
            if let Some(death) = running.death(Duration::from_millis(5)).await {
                return Err(death);
            }
            if start.elapsed() > START_TIMEOUT {
                let (kind, log) = (self.kind, running.log_tail());
                let message = format!("{kind} is not listening after {START_TIMEOUT:?}: {log}");
                return Err(Error::Setup(message));
            }
        }
        // Lets the broker close the probe's connection before its memory is first read.
        sleep(Duration::from_millis(10)).await;
        Ok(running)
    }

    fn spawn(
        &self,
        bench: &Bench,
        more_config: &str,
        arguments: impl FnOnce(&mut Command, SocketAddr, &Path),
    ) -> io::Result<Running> {
        let folder = TempDir::with_prefix_in("keelmq-bench-", &bench.folder)?;
        let (address, admin) = free_addresses()?;
        let config = folder.path().join(self.kind.config_file());
        let text = self.kind.config(address.port(), admin.port(), bench.tls.as_ref());
        fs::write(&config, text + more_config)?;
        let url = format!("{}://{address}", if bench.tls.is_some() { "mqtts" } else { "mqtt" });
        let options = Options { insecure: true, ..Options::default() };
        let target = Target::new(&url, &options).map_err(io::Error::other)?;
        let log = File::create(folder.path().join(LOG_FILE))?;

        let mut command = Command::new(&self.program);
        arguments(&mut command, address, &config);
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).kill_on_drop(true);
        // A broker sizes its thread pools as it starts, so it must be born on its core.
        pin_thread(bench.broker_core)?;
        let child = command.spawn();
        pin_thread(bench.load_core)?;
        Ok(Running { child: child?, target, config, folder })
    }
}

/// Both ports are held at once, so that they differ.
fn free_addresses() -> io::Result<(SocketAddr, SocketAddr)> {
    let any = (Ipv4Addr::LOCALHOST, 0);
    let (first, second) = (TcpListener::bind(any)?, TcpListener::bind(any)?);
    Ok((first.local_addr()?, second.local_addr()?))
}

/// A broker's process and folder. Dropping it kills the one and removes the other.
pub struct Running {
    child: Child,
    pub target: Target,
    pub config: PathBuf,
    pub folder: TempDir,
}

impl Running {
    pub fn pid(&self) -> Option<u32> {
        self.child.id()
    }

    /// Why the process ended, if it does so within `wait`.
    pub async fn death(&mut self, wait: Duration) -> Option<Error> {
        let status = timeout(wait, self.child.wait()).await.ok()?.ok()?;
        Some(Error::Died { status, log: self.log_tail() })
    }

    pub async fn stop(mut self) {
        let pid = self.pid().and_then(|pid| Pid::from_raw(pid.cast_signed()));
        let signalled = pid.is_some_and(|pid| kill_process(pid, Signal::TERM).is_ok());
        if signalled && self.death(STOP_TIMEOUT).await.is_none() {
            // This fails only if the process has ended after all.
            let _ = self.child.kill().await;
        }
    }

    pub fn log_tail(&self) -> String {
        last_lines(&self.folder.path().join(LOG_FILE))
    }
}

pub fn last_lines(file: &Path) -> String {
    let bytes = fs::read(file).unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    let lines: Vec<_> = text.lines().filter(|line| !line.trim().is_empty()).collect();
    format!("{:?}", lines[lines.len().saturating_sub(5)..].join(" / "))
}
