//! Certificates for TLS listeners and their clients, made by `openssl` as an operator's are.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use keelmq_conformance::target::Options;
use tempfile::TempDir;

use super::command;

pub const LOOPBACK_NAMES: &str = "subjectAltName=DNS:localhost,IP:127.0.0.1,IP:::1";

const CA_CONFIG: &str = "[ca]\ndefault_ca=it\n[it]\ndatabase=index\ncrlnumber=number\n\
    certificate=ca.pem\nprivate_key=ca.key\ndefault_md=sha256\ndefault_crl_days=2\n";

/// A certificate authority. Its files, and all that it issues, last as long as it does.
pub struct Authority {
    folder: TempDir,
    issued: AtomicU32,
    own_request: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Issued {
    pub cert: PathBuf,
    pub key: PathBuf,
}

#[derive(Clone, Copy, Debug)]
pub enum Key {
    EcPkcs8,
    EcSec1,
    RsaPkcs1,
    RsaPkcs8,
    Ed25519,
}

impl Authority {
    pub fn new(name: &str) -> Self {
        Self::with(
            name,
            None,
            &["basicConstraints=critical,CA:TRUE", "keyUsage=keyCertSign,cRLSign"],
        )
    }

    /// It signs whether or not its `extensions` allow that. Without `issuer` it is self-signed.
    pub fn with(name: &str, issuer: Option<&Self>, extensions: &[&str]) -> Self {
        let mut own_flags = "-key ca.key -out ca.pem".to_owned();
        if let Some(issuer) = issuer {
            let (cert, key) = (issuer.cert(), issuer.path("ca.key"));
            own_flags += &format!(" -CA {} -CAkey {}", cert.display(), key.display());
        }
        let (folder, issued) = (tempfile::tempdir().unwrap(), AtomicU32::new(0));
        let mut authority = Self { folder, issued, own_request: Vec::new() };
        authority.own_request = authority.request(&own_flags, name, extensions);
        authority.generate(Key::EcPkcs8, "ca.key");
        authority.run(command("openssl").args(&authority.own_request));
        authority
    }

    /// Makes its own certificate again, valid for two days from `offset_secs` after now.
    pub fn redate(&self, offset_secs: i64) {
        let offset = format!("FAKETIME={offset_secs:+}");
        self.run(
            command("env")
                .args([super::PRELOAD_FAKETIME, &offset, "openssl"])
                .args(&self.own_request),
        );
    }

    /// Its own certificate and key.
    pub fn own(&self) -> Issued {
        Issued { cert: self.cert(), key: self.path("ca.key") }
    }

    pub fn cert(&self) -> PathBuf {
        self.path("ca.pem")
    }

    /// For a listener on loopback.
    pub fn server(&self) -> Issued {
        self.issue("broker", Key::EcPkcs8, &[LOOPBACK_NAMES])
    }

    pub fn client(&self, common_name: &str) -> Issued {
        self.issue(common_name, Key::EcPkcs8, &["extendedKeyUsage=clientAuth"])
    }

    /// Without extensions, the certificate is of X.509 version 1.
    pub fn issue(&self, common_name: &str, kind: Key, extensions: &[&str]) -> Issued {
        let number = self.issued.fetch_add(1, Ordering::Relaxed);
        let (cert, key) = (format!("{number}.pem"), format!("{number}.key"));
        self.generate(kind, &key);
        let flags = format!("-CA ca.pem -CAkey ca.key -key {key} -out {cert}");
        self.run(command("openssl").args(self.request(&flags, common_name, extensions)));
        Issued { cert: self.path(&cert), key: self.path(&key) }
    }

    /// The text of a revocation list, whose number is higher than that of any before it.
    pub fn crl(&self, revoked: &[&Issued]) -> Vec<u8> {
        let number = fs::read_to_string(self.path("number")).unwrap_or("FF\n".into());
        for (name, text) in [("ca.cnf", CA_CONFIG), ("index", ""), ("number", &number)] {
            fs::write(self.path(name), text).unwrap();
        }
        for issued in revoked {
            self.openssl("ca -config ca.cnf -revoke", &[issued.cert.to_str().unwrap()]);
        }
        self.openssl("ca -config ca.cnf -gencrl -out crl.pem", &[]);
        fs::read(self.path("crl.pem")).unwrap()
    }

    /// For a client that trusts this authority, and may present a certificate.
    pub fn options(&self, client: Option<&Issued>) -> Options {
        let (cert, key) = client.cloned().map(|it| (it.cert, it.key)).unzip();
        Options { cafile: Some(self.cert()), cert, key, ..Options::default() }
    }

    /// Runs in the authority's folder. Returns all that was printed.
    pub fn openssl(&self, words: &str, more: &[&str]) -> String {
        self.run(command("openssl").args(words.split(' ')).args(more))
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn generate(&self, kind: Key, file: &str) {
        let words = match kind {
            Key::EcPkcs8 => "genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256",
            Key::EcSec1 => "ecparam -genkey -name secp384r1",
            Key::RsaPkcs1 => "genrsa -traditional",
            Key::RsaPkcs8 => "genpkey -algorithm RSA",
            Key::Ed25519 => "genpkey -algorithm ED25519",
        };
        self.openssl(words, &["-out", file]);
    }

    /// The arguments with which `openssl` makes a certificate.
    fn request(&self, flags: &str, common_name: &str, extensions: &[&str]) -> Vec<String> {
        let words = format!("req -new -x509 -utf8 -config /dev/null -days 2 {flags}");
        let subject = format!("/O=KeelMQ tests/CN={common_name}");
        let mut args = Vec::from_iter(words.split(' ').chain(["-subj", &subject]));
        args.extend(extensions.iter().flat_map(|extension| ["-addext", extension]));
        // OpenSSL has needed to be asked since 3.2.
        if extensions.is_empty() && self.openssl("req -help", &[]).contains("-x509v1") {
            args.push("-x509v1");
        }
        args.into_iter().map(Into::into).collect()
    }

    fn run(&self, command: &mut Command) -> String {
        let output = command.current_dir(self.folder.path()).output().unwrap();
        let printed =
            String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(output.status.success(), "{command:?}: {printed}");
        printed
    }
}

impl Issued {
    /// Appends the certificates of `intermediates` to its file.
    pub fn followed_by(self, intermediates: &[&Authority]) -> Self {
        let files = [self.cert.clone()].into_iter().chain(intermediates.iter().map(|it| it.cert()));
        let chain = Vec::from_iter(files.flat_map(|file| fs::read(file).unwrap()));
        fs::write(&self.cert, chain).unwrap();
        self
    }

    /// The keys of a listener's `tls` section that name this pair.
    pub fn toml(&self) -> String {
        format!("tls.cert = {:?}\ntls.key = {:?}\n", self.cert, self.key)
    }
}
