//! `keelmq bans`: who is kept out, whichever way they log in.

use std::fs::File;
use std::io::{self, Read};
use std::time::Duration;

use clap::builder::{NonEmptyStringValueParser, PossibleValuesParser};
use clap::{Args, Parser, Subcommand};
use hyper::Method;
use keelmq::api::{Ban, BanPage, BanSettings, Deleted};
use keelmq_protocol::Namespace;
use keelmq_storage::directory::BanKind;
use ring::digest::{SHA256, digest};
use tokio_rustls::rustls::pki_types::CertificateDer;
use tokio_rustls::rustls::pki_types::pem::PemObject;

use crate::admin::{AdminClient, Paging, escape, whole_seconds};
use crate::default_command::or_list;
use crate::error::Error;
use crate::output::Output;
use crate::table::{Column, Table, plain, time_left};

const MAX_PEM_BYTES: u64 = 1 << 20;

const BANS: &[Column<Ban>] = &[
    ("KIND", |it| plain(&it.kind)),
    ("VALUE", |it| plain(&it.value)),
    ("EXPIRES", |it| it.expires_in_seconds.map_or("never".into(), time_left)),
    ("REASON", |it| plain(&it.reason)),
];

#[derive(Args)]
pub struct Options {
    #[command(subcommand)]
    command: Option<Command>,

    #[command(flatten)]
    list: List,

    #[command(flatten)]
    output: Output,
}

#[derive(Subcommand)]
enum Command {
    /// List the bans, as is done without a command
    List(List),
    /// Disconnect those whom it concerns, and keep them out
    Add {
        #[command(flatten)]
        subject: Subject,
        /// How long, such as 1h [default: for good]
        #[arg(long = "for", value_name = "TIME", value_parser = humantime::parse_duration)]
        time: Option<Duration>,
        /// A note for operators. The client is not told
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
    },
    /// Lift a ban
    Remove(Subject),
}

#[derive(Parser, PartialEq)]
struct List {
    #[command(flatten)]
    paging: Paging,
}

#[derive(Args)]
struct Subject {
    #[arg(value_parser = PossibleValuesParser::new(BanKind::ALL.map(BanKind::name)))]
    kind: String,

    /// An address may be a range, such as 10.0.0.0/8. A token's id is its `jti`. A certificate is
    /// its SHA-256 fingerprint, or a PEM file that starts with it
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    value: String,

    /// The user or the client id in this tenant only [default: everywhere]
    #[arg(long, value_parser = |name: &str| Namespace::new(name).map_err(|why| why.detail))]
    tenant: Option<Namespace>,
}

pub async fn bans(admin: AdminClient, options: Options) -> Result<(), Error> {
    let Options { command, list, output } = options;
    match or_list(command, list, Command::List)? {
        Command::List(List { paging }) => {
            let page = admin.pages::<BanPage>("bans?", &paging).await?;
            output.print(&page, |it| Table::of(&it.bans, BANS))
        }
        Command::Add { subject, time, reason } => {
            let settings = BanSettings { seconds: time.map(whole_seconds), reason };
            let answer = admin.send::<Ban>(Method::PUT, &subject.path()?, &settings).await?;
            output.print(&answer, |it| {
                let term = it.expires_in_seconds.map_or("good".into(), time_left);
                format!("Banned for {term}: {} {}", plain(&it.kind), plain(&it.value))
            })
        }
        Command::Remove(subject) => {
            output.print(&admin.delete::<Deleted>(&subject.path()?).await?, |_| "Lifted.")
        }
    }
}

impl Subject {
    fn path(self) -> Result<String, Error> {
        let Self { kind, value, tenant } = self;
        let value = match (kind.as_str(), tenant) {
            ("user" | "client_id", Some(tenant)) => tenant.qualify(&value),
            (_, Some(_)) => {
                return Err(Error::Declined("--tenant is only for a user or a client_id".into()));
            }
            ("certificate", None) if !is_meant_as_fingerprint(&value) => fingerprint_of(&value)
                .map_err(|cause| Error::Input { name: plain(&value), cause })?,
            (_, None) => value,
        };
        Ok(format!("bans/{kind}/{}", escape(&value)))
    }
}

/// OpenSSL writes `sha256 Fingerprint=AB:CD:...`. The broker checks its length.
fn is_meant_as_fingerprint(text: &str) -> bool {
    let digits = text.rsplit_once('=').map_or(text, |(_, digits)| digits);
    digits.trim().chars().all(|it| it == ':' || it.is_ascii_hexdigit())
}

/// Of the file's first certificate, which in a chain is the client's own.
fn fingerprint_of(file: &str) -> io::Result<String> {
    let mut pem = Vec::new();
    File::open(file)?.take(MAX_PEM_BYTES).read_to_end(&mut pem)?;
    let certificate = CertificateDer::from_pem_slice(&pem)
        .map_err(|_| io::Error::other("it holds no certificate in PEM"))?;
    Ok(hex::encode(digest(&SHA256, &certificate)))
}
