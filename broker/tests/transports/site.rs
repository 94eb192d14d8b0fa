//! A broker with a listener of each kind, and the authority that has signed its certificate.

use std::process::{Output, Stdio};

use keelmq_conformance::client::{self, Client};
use keelmq_conformance::target::{Options, Target};
use keelmq_conformance::wire::{Connect, Version};
use rustix::process::Signal;

use crate::harness::{Authority, Broker, Issued, PATIENCE, Setup, command, eventually};

/// In the order of the listeners.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scheme {
    Mqtt,
    Mqtts,
    Ws,
    Wss,
}

impl Scheme {
    pub const WRAPPED: [Self; 3] = [Self::Mqtts, Self::Ws, Self::Wss];
}

pub struct Site {
    pub broker: Broker,
    pub authority: Authority,
}

impl Site {
    /// `sections` go before the listeners, and `keys` into each of them but the first.
    pub async fn start(sections: &str, keys: &str) -> Self {
        let authority = Authority::new("site");
        let (tls, websocket) = (authority.server().toml(), "transport = 'websocket'\n");
        let wrapped = [&tls, websocket, &format!("{tls}{websocket}")];
        let wrapped = wrapped.map(|own| format!("[[listeners]]\n{own}{keys}\n")).concat();
        let broker = Broker::start(&format!("{sections}\n[[listeners]]\n{wrapped}")).await;
        Self { broker, authority }
    }

    pub fn target(&self, scheme: Scheme) -> Target {
        Target::new(&self.broker.setup.url(scheme as usize), &self.authority.options(None)).unwrap()
    }

    pub async fn connect(&self, scheme: Scheme, id: &str) -> Client {
        connect(&self.target(scheme), Connect::new(Version::V5, id)).await.unwrap()
    }
}

pub async fn connect(target: &Target, connect: Connect) -> Result<Client, client::Error> {
    let mut client = Client::connect(target, connect).await?;
    client.timeout = PATIENCE;
    Ok(client)
}

/// Tries the first listener, with no client id.
pub async fn enter(broker: &Broker, options: &Options) -> Result<Client, client::Error> {
    let target = Target::new(&broker.setup.url(0), options).unwrap();
    connect(&target, Connect::new(Version::V5, "")).await
}

/// A broker whose one listener wants a certificate from `authority`, and has further `keys`.
pub fn mutual(authority: &Authority, keys: &str) -> Setup {
    let server = authority.server().toml();
    let setup = Setup::new(&format!("[[listeners]]\n{server}tls.client_ca = 'ca.pem'\n{keys}"));
    setup.write("ca.pem", std::fs::read(authority.cert()).unwrap());
    setup
}

/// Returns once the broker has taken up its config file again.
pub async fn reload(broker: &mut Broker) {
    let count = |broker: &Broker| broker.lines_with(&["reloaded the config"]).len();
    let before = count(broker);
    broker.signal(Signal::HUP);
    eventually("the reload", async || (count(broker) > before).then_some(()).ok_or(())).await;
}

/// MQTT through OpenSSL's client, which can be held to one version.
pub struct Device {
    pub client: Client,
    _process: tokio::process::Child,
}

impl Device {
    pub fn start(flags: &str) -> Self {
        let mut openssl = tokio::process::Command::from(command("openssl"));
        openssl.args(["s_client", "-quiet"]).args(flags.split(' ')).kill_on_drop(true);
        openssl.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut process = openssl.spawn().unwrap();
        let pipes = tokio::io::join(process.stdout.take().unwrap(), process.stdin.take().unwrap());
        let mut client = Client::over(Box::new(pipes), Version::V311);
        client.timeout = PATIENCE;
        Self { client, _process: process }
    }

    pub async fn subscribe(&mut self, filter: &str) {
        self.client.handshake(Connect::new(Version::V311, "device")).await.unwrap();
        self.client.subscribe(filter, 0).await.unwrap();
    }
}

/// Tries the first listener with OpenSSL's client, which presents any certificate.
pub async fn gets_in(broker: &Broker, version: &str, Issued { cert, key }: &Issued) -> bool {
    let (address, cert, key) = (broker.setup.address(0), cert.display(), key.display());
    let flags =
        format!("{version} -cipher ALL:@SECLEVEL=0 -connect {address} -cert {cert} -key {key}");
    let connack = Device::start(&flags).client.handshake(Connect::new(Version::V311, "")).await;
    connack.is_ok_and(|it| it.reason == 0)
}

/// Runs a program to its end. `words` are split at spaces, and `more` are not.
pub async fn run(program: &str, words: &str, more: &[&str]) -> Output {
    let mut process = tokio::process::Command::from(command(program));
    process.args(words.split_whitespace()).args(more).kill_on_drop(true);
    // Where Debian keeps its modules, for a Node.js that is not Debian's.
    let output = process.env("NODE_PATH", "/usr/share/nodejs").output();
    let output = tokio::time::timeout(PATIENCE, output).await;
    output.unwrap_or_else(|_| panic!("{program} {words} did not exit")).unwrap()
}
