//! The broker's processes: one node, or the nodes of a cluster.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use tokio::net::TcpSocket;
use tokio::process::{Child, Command};
use tokio::time::{sleep, timeout};

use super::container::Container;
use super::report::NodeReport;
use super::{Args, Error, Result, passwords, probes};
use crate::bench::compare::broker::last_lines;
use crate::bench::compare::cluster::{is_settled, reserve_port};

const START_TIMEOUT: Duration = Duration::from_secs(180);
const POLL: Duration = Duration::from_millis(100);
const SECRET_FILE: &str = "cluster.secret";

/// Dropping it kills the process.
pub struct Node {
    pub mqtt: SocketAddr,
    pub http: SocketAddr,
    /// The broker's own, also where `child` is the `docker` command.
    pub pid: u32,
    pub log: PathBuf,
    pub container: Option<Container>,
    /// The kernel's high-water mark when it was last read, since it goes with the process.
    pub peak_resident_bytes: u64,
    name: String,
    config: PathBuf,
    keep_logs: Option<PathBuf>,
    child: Child,
    _ports: [TcpSocket; 2],
}

/// Returns once every node is ready and no shard moves.
pub async fn start_all(program: &Path, folder: &Path, args: &Args) -> Result<Vec<Node>> {
    let count = args.nodes.get();
    let links = (0..count).map(|_| reserve_port()).collect::<Result<Vec<_>, _>>()?;
    let seeds = Vec::from_iter(links.iter().map(|(_, address)| address));
    fs::write(folder.join(SECRET_FILE), format!("{:032x}\n", fastrand::u128(..)))?;
    let mut nodes = Vec::new();
    for (index, address) in seeds.iter().enumerate() {
        let mut settings = args.settings.join("\n");
        if count > 1 {
            settings += &format!(
                "\ncluster.bind = {address:?}\n\
                 cluster.seeds = {seeds:?}\n\
                 cluster.expect = {count}\n\
                 cluster.secret_file = {SECRET_FILE:?}"
            );
        }
        nodes.push(Node::spawn(program, folder, format!("node{index}"), &settings, args)?);
    }
    for node in &mut nodes {
        node.wait_until_ready(program, count > 1).await?;
    }
    Ok(nodes)
}

impl Node {
    fn spawn(program: &Path, folder: &Path, name: String, more: &str, args: &Args) -> Result<Self> {
        let ((mqtt_port, mqtt), (http_port, http)) = (reserve_port()?, reserve_port()?);
        let config = folder.join(format!("{name}.toml"));
        let text = format!(
            "node.name = {name:?}\n\
             node.data_dir = {name:?}\n\
             listeners = [{{ bind = {mqtt:?} }}]\n\
             admin.bind = {http:?}\n\
             auth.allow_anonymous = true\n\
             auth.password_file = {:?}\n\
             {more}\n",
            passwords::FILE
        );
        fs::write(&config, text)?;

        let (container, mut command) = match &args.memory {
            Some(memory) => {
                let container = Container::new(folder)?;
                let command = container.command(program, folder, memory)?;
                (Some(container), command)
            }
            None => (None, Command::new(program)),
        };
        let log = folder.join(format!("{name}.log"));
        let output = File::create(&log)?;
        command.args(["run", "-c"]).arg(&config).kill_on_drop(true);
        let child =
            command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output).spawn()?;
        Ok(Self {
            mqtt: mqtt_port.local_addr()?,
            http: http_port.local_addr()?,
            pid: child.id().expect("it has not been waited for"),
            log,
            container,
            peak_resident_bytes: 0,
            name,
            config,
            keep_logs: args.keep_logs.clone(),
            child,
            _ports: [mqtt_port, http_port],
        })
    }

    async fn wait_until_ready(&mut self, program: &Path, in_cluster: bool) -> Result<()> {
        let start = Instant::now();
        while !self.is_ready().await || (in_cluster && !is_settled(program, &self.config).await) {
            if self.has_died() || start.elapsed() > START_TIMEOUT {
                let (name, log) = (&self.name, last_lines(&self.log));
                return Err(Error::Setup(format!("{name} did not start; its log ends {log}")));
            }
            sleep(POLL).await;
        }
        if let Some(container) = &self.container {
            self.pid = container.pid()?;
        }
        Ok(())
    }

    async fn is_ready(&self) -> bool {
        matches!(timeout(START_TIMEOUT, probes::get(self.http, "/readyz")).await, Ok(Ok(())))
    }

    pub fn has_died(&mut self) -> bool {
        !matches!(self.child.try_wait(), Ok(None))
    }

    pub fn report(&mut self) -> Result<NodeReport> {
        let status = self.child.try_wait()?;
        if let Some(folder) = &self.keep_logs {
            fs::create_dir_all(folder)?;
            fs::copy(&self.log, folder.join(format!("{}.log", self.name)))?;
        }
        Ok(NodeReport {
            name: self.name.clone(),
            peak_resident_bytes: self.peak_resident_bytes,
            log_bytes: self.log.metadata()?.len(),
            oom_killed: self.container.as_ref().map(Container::was_oom_killed).transpose()?,
            death: status.map(|status| format!("{status}; its log ends {}", last_lines(&self.log))),
        })
    }
}
