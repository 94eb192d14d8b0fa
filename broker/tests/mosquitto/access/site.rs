//! A folder with a Mosquitto config, served first by Mosquitto and then by KeelMQ on the same ports.

use std::fs;
use std::net::SocketAddr;

use keelmq_conformance::target::Options;
use tokio::net::TcpSocket;

use super::Comparison;
use super::probe::{self, Transport, Visitor};
use crate::harness::{Authority, Issued, Mosquitto, Setup, command, reserve_port};
use crate::import::{Imported, try_import};

/// The users of `passwd0` and `passwd1`, with their passwords.
const PASSWORD_FILES: [&[[&str; 2]]; 2] =
    [&[["root", "root"], ["ann", "first"], ["bob", "bob"]], &[["root", "root"], ["ann", "second"]]];

/// The password files and certificates that every site has.
pub struct Credentials {
    files: Vec<(String, Vec<u8>)>,
    authority: Authority,
    ann: Issued,
    revoked: Issued,
    foreign: Issued,
    _foreign_authority: Authority,
}

pub struct Site<'a> {
    setup: Setup,
    credentials: &'a Credentials,
    ports: Vec<(TcpSocket, SocketAddr)>,
    /// Each config and ACL file under its name, to show when the brokers differ.
    listing: String,
}

impl Credentials {
    pub fn new() -> Self {
        let (authority, other) = (Authority::new("site"), Authority::new("other"));
        let (server, revoked) = (authority.server(), authority.client("bob"));
        let mut files = vec![("crl.pem".to_owned(), authority.crl(&[&revoked]))];
        let mut paths = vec![
            ("ca.pem".to_owned(), authority.cert()),
            ("cert.pem".to_owned(), server.cert),
            ("key.pem".to_owned(), server.key),
        ];
        for (index, users) in PASSWORD_FILES.into_iter().enumerate() {
            let name = format!("passwd{index}");
            let path = authority.path(&name);
            fs::write(&path, "").unwrap();
            for user in users {
                let output = command("mosquitto_passwd").arg("-b").arg(&path).args(user).output();
                assert!(output.unwrap().status.success());
            }
            paths.push((name, path));
        }
        files.extend(paths.into_iter().map(|(name, path)| (name, fs::read(path).unwrap())));
        let (ann, foreign) = (authority.client("ann"), other.client("root"));
        Self { files, authority, ann, revoked, foreign, _foreign_authority: other }
    }

    /// The scheme of a client's URL, and its certificates.
    pub fn of(&self, transport: Transport) -> (&'static str, Options) {
        let certificate = match transport {
            Transport::Plain => return ("mqtt", Options::default()),
            Transport::Tls => None,
            Transport::CertificateOfAnn => Some(&self.ann),
            Transport::RevokedCertificate => Some(&self.revoked),
            Transport::ForeignCertificate => Some(&self.foreign),
        };
        ("mqtts", self.authority.options(certificate))
    }
}

impl<'a> Site<'a> {
    pub fn new(credentials: &'a Credentials) -> Self {
        let setup = Setup::new("");
        fs::create_dir(setup.path("conf.d")).unwrap();
        for (name, bytes) in &credentials.files {
            setup.write(name, bytes);
        }
        Self { setup, credentials, ports: Vec::new(), listing: String::new() }
    }

    /// A port on 127.0.0.1, for the next listener.
    pub fn add_port(&mut self) -> u16 {
        let (socket, address) = reserve_port();
        self.ports.push((socket, address));
        address.port()
    }

    pub fn listeners(&self) -> usize {
        self.ports.len()
    }

    /// The main file is `m.conf`.
    pub fn write(&mut self, name: &str, text: &str) {
        self.setup.write(name, text);
        self.listing += &format!("--- {name}\n{text}");
    }

    /// Panics if KeelMQ allows more. An error is the log of a Mosquitto that has refused to start.
    pub async fn compare(self, visitors: &[Visitor]) -> Result<Comparison, String> {
        let Self { mut setup, credentials, ports, listing } = self;
        let addresses = Vec::from_iter(ports.iter().map(|(_, address)| *address));
        let mut process = Mosquitto::run(&setup.path(""), "m.conf").await?;
        let imported = try_import(&setup, fs::read(setup.path("m.conf")).unwrap());
        let Imported { toml, notes, config } =
            imported.unwrap_or_else(|said| panic!("{listing}--- import has failed\n{said}"));
        let listing = format!("{listing}--- keelmq.toml\n{toml}");
        let open = config.listener_addresses().unwrap().concat();
        let stray = open.iter().find(|address| !addresses.contains(address));
        assert_eq!(stray, None, "Mosquitto does not listen there\n{listing}");

        let is_open = |visitor: &&Visitor| open.contains(&addresses[visitor.listener]);
        let visitors = Vec::from_iter(visitors.iter().filter(is_open).copied());
        let mosquitto = probe::visit(&visitors, &addresses, credentials).await;
        assert_eq!(process.try_wait().unwrap(), None, "Mosquitto has died\n{listing}");
        process.kill().await.unwrap();

        let mut keelmq = probe::Outcome::default();
        if !open.is_empty() {
            setup.configure(&toml);
            let _broker = setup.start().await;
            keelmq = probe::visit(&visitors, &addresses, credentials).await;
        }
        let gained = Vec::from_iter(keelmq.allowed.difference(&mosquitto.allowed));
        let examples = String::from_iter(gained.iter().take(10).map(|it| format!("{it:?}\n")));
        assert!(
            gained.is_empty(),
            "{listing}--- listeners\n{addresses:?}\n--- only KeelMQ allows {}, such as\n{examples}",
            gained.len()
        );
        let (listeners, imported_listeners) = (addresses.len(), open.len());
        Ok(Comparison { listeners, imported_listeners, keelmq, mosquitto, notes })
    }
}
