//! The input is read as an ACL file, as a password file, and as the messages of a SCRAM login.

#![no_main]
#![allow(dead_code)]

#[path = "../../broker/src/auth/acl.rs"]
mod acl;
#[path = "../../broker/src/auth/checks.rs"]
mod checks;
#[path = "../../broker/src/auth/decoy.rs"]
mod decoy;
#[path = "../../broker/src/auth/failures.rs"]
mod failures;
#[path = "../../broker/src/auth/fingerprint.rs"]
mod fingerprint;
#[path = "../../broker/src/auth/hash.rs"]
mod hash;
#[path = "../../broker/src/auth/hashers.rs"]
mod hashers;
#[path = "../../broker/src/auth/line.rs"]
mod line;
#[path = "../../broker/src/auth/lines.rs"]
mod lines;
#[path = "../../broker/src/auth/passwords.rs"]
mod passwords;
#[path = "../../broker/src/auth/recent.rs"]
mod recent;
#[path = "../../broker/src/auth/refusal.rs"]
mod refusal;
#[path = "../../session/src/access/rule.rs"]
mod rule;
#[path = "../../broker/src/auth/scram.rs"]
mod scram;
#[path = "../../broker/src/auth/scram_credential.rs"]
mod scram_credential;

use std::sync::LazyLock;

use acl::Acl;
use decoy::Decoys;
use hash::Hash;
use keelmq_protocol::{TENANT_PREFIX, matches, validate_topic};
use passwords::Passwords;
use rule::{Names, Permission};
use scram::Challenge;
use scram_credential::ScramCredential;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let (first, second) =
        data.split_at(data.iter().position(|&byte| byte == 0xFF).unwrap_or(data.len()));
    let second = second.get(1..).unwrap_or_default();
    check_acl(first, &String::from_utf8_lossy(second));
    check_passwords(first);
    check_scram(first, second);
});

/// A rule covers exactly the topics that its filter matches, apart from a denial within a tenant.
fn check_acl(file: &[u8], topic: &str) {
    let Ok(acl) = Acl::parse(file) else { return };
    let names = Names { client_id: "c", user: Some("u") };
    for rule in acl.block(None).iter().chain(&**acl.block(names.user)).chain(&*acl.patterns) {
        let filter = rule.filter(names).expect("there is a user");
        for topic in [topic, &filter.replace(['+', '#'], "a")] {
            let is_wider = rule.permission == Permission::Deny && topic.starts_with(TENANT_PREFIX);
            if validate_topic(topic).is_ok() && !is_wider {
                assert_eq!(rule.covers(topic, names), matches(&filter, topic), "{filter} {topic}");
            }
        }
    }
}

/// Nothing is verified here: a hash may ask for any number of iterations.
fn check_passwords(file: &[u8]) {
    assert_eq!(lines::split(file).collect::<Vec<_>>().concat(), file);
    if let Ok(passwords) = Passwords::parse(file, None) {
        assert!(Passwords::parse(file, Some(&passwords)).is_ok());
    }
    if let Ok(Ok(Hash::Scram(verifier))) = str::from_utf8(file).map(Hash::parse) {
        assert!(Hash::parse(&verifier.to_string()) == Ok(Hash::Scram(verifier)));
    }
}

/// Nobody gets in without the password, and an answer fits an MQTT field.
fn check_scram(first: &[u8], last: &[u8]) {
    static PASSWORDS: LazyLock<Passwords> = LazyLock::new(|| {
        let file = format!("u:{}", ScramCredential::generate(b"not in the corpus").unwrap());
        Passwords::parse(file.as_bytes(), None).unwrap()
    });
    let decoys = Decoys::new(b"secret");
    let Ok((challenge, answer)) = Challenge::begin(&PASSWORDS, &decoys, first) else { return };
    assert!(answer.len() <= usize::from(u16::MAX));
    // The server's nonce is random, so the input says where it goes.
    let nonce = answer.split(',').next().unwrap_or_default();
    let last = String::from_utf8_lossy(last).replacen("NONCE", nonce, 1);
    assert!(challenge.finish(last.as_bytes()).is_err());
}

// What those modules take from the rest of the broker.

mod error {
    use std::path::{Path, PathBuf};

    pub struct Error;

    pub enum Cause {
        Line { path: PathBuf, number: usize, problem: String },
    }

    impl Error {
        pub fn new(_: Cause) -> Self {
            Self
        }

        pub fn file(_: &str, _: &Path, _: std::io::Error) -> Self {
            Self
        }
    }
}
