//! The TLS flags of `pub` and `sub`, which mean what they do for Mosquitto's clients.

use std::path::PathBuf;

use clap::Args;
use keelmq::config::ClientTls;
use keelmq::tls::Connector;

use super::error::Error;

#[derive(Args, Default, PartialEq)]
#[group(id = "tls")]
#[command(next_help_heading = "TLS, which any of these or port 8883 turns on")]
pub struct Options {
    /// Trust the authorities in this PEM file
    #[arg(long, value_name = "FILE")]
    cafile: Option<PathBuf>,

    /// Trust the authorities in this folder
    #[arg(long, value_name = "DIR")]
    capath: Option<PathBuf>,

    /// Trust the system's authorities, as is done without --cafile and --capath
    #[arg(long)]
    tls_use_os_certs: bool,

    /// Present this certificate
    #[arg(long, value_name = "FILE", requires = "key")]
    cert: Option<PathBuf>,

    /// Its private key
    #[arg(long, value_name = "FILE", requires = "cert")]
    key: Option<PathBuf>,

    /// Accept a trusted certificate that does not name the host
    #[arg(long)]
    insecure: bool,

    /// The oldest version to accept: tlsv1.2 or tlsv1.3
    #[arg(long, value_name = "VERSION", value_parser = ["tlsv1.2", "tlsv1.3"])]
    tls_version: Option<String>,

    /// Ask for this protocol with ALPN
    #[arg(long, value_name = "PROTOCOL", value_parser = protocol)]
    tls_alpn: Option<String>,
}

impl Options {
    pub fn is_given(&self) -> bool {
        *self != Self::default()
    }

    pub fn connector(&self) -> Result<Connector, Error> {
        let mut tls = ClientTls::default();
        (tls.ca_file, tls.ca_dir) = (self.cafile.clone(), self.capath.clone());
        (tls.cert, tls.key) = (self.cert.clone(), self.key.clone());
        (tls.system_roots, tls.verify_host) = (self.tls_use_os_certs, !self.insecure);
        tls.require_tls13 = self.tls_version.as_deref() == Some("tlsv1.3");
        tls.alpn = self.tls_alpn.clone();
        Ok(Connector::load(&tls, "--cafile")?)
    }
}

fn protocol(text: &str) -> Result<String, &'static str> {
    (1..=255).contains(&text.len()).then(|| text.into()).ok_or("must be 1 to 255 bytes")
}
