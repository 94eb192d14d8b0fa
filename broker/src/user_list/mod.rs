//! Files that list users, as rows for the directory.
//!
//! Start at [`Format::read`]. A CSV or a password file is read a line at a time, so its size does not
//! matter. No error quotes a password.

mod csv_header;
mod csv_rows;
pub mod dynamic_security;
mod generate;
mod lines;
mod password_file;
mod spreadsheet;

use std::io::{self, Read};
use std::sync::Arc;
use std::time::Duration;

use keelmq_storage::directory::{Name, Role, Row, User};
use serde::Deserialize;
use utoipa::ToSchema;

pub use self::generate::{Generated, generate_passwords};
use self::lines::Lines;

/// A line this long is no user.
const MAX_LINE_BYTES: usize = 64 << 10;
const MAX_LINES: u64 = 5_000_000;

/// About what Argon2id takes on one core.
const SLOW_HASH_MILLIS: u64 = 25;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, ToSchema, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum Format {
    /// A header row, and a row for each user
    Csv,
    /// USER:HASH on each line, as Mosquitto has it
    #[value(alias = "password-file")]
    PasswordFile,
    /// The JSON of Mosquitto's dynamic-security plugin
    #[value(alias = "dynamic-security")]
    DynamicSecurity,
}

/// A file that is being read.
pub struct List<'a> {
    /// It must not be read beyond its first error.
    pub entries: Box<dyn Iterator<Item = Result<Entry, Error>> + 'a>,
    /// What is narrowed or left out, a sentence each.
    pub notes: Vec<String>,
}

pub struct Entry {
    /// `None` in JSON, which may all be on one line.
    pub line: Option<u64>,
    pub name: Name,
    pub record: Record,
}

pub enum Record {
    Role(Role),
    User(ListedUser),
}

/// A field that the file has no place for is `None`, and stays as it is for a user that is replaced.
#[derive(Debug, Default, PartialEq)]
pub struct ListedUser {
    pub password: Password,
    pub tenant: Option<Name>,
    pub roles: Option<Arc<[Name]>>,
    pub client_id: Option<Option<Name>>,
    pub is_disabled: Option<bool>,
}

#[derive(Debug, Default, PartialEq)]
pub enum Password {
    /// The file does not say, so the user must have one already, or get a generated one.
    #[default]
    Missing,
    /// The user is meant to have none, and logs in with a certificate.
    Unwanted,
    Plain(String),
    Hash(Box<str>),
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("line {0}: {1}")]
    Line(u64, String),
    #[error("{0}")]
    File(String),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Format {
    /// The text is UTF-8, or UTF-16 with a byte order mark. JSON is read whole, so the caller bounds
    /// its size.
    pub fn read<'a>(self, file: impl Read + 'a) -> Result<List<'a>, Error> {
        let mut decoder = encoding_rs_io::DecodeReaderBytesBuilder::new();
        let text = decoder.utf8_passthru(true).strip_bom(true).build(file);
        match self {
            Self::Csv => csv_rows::read(Lines::new(text)),
            Self::PasswordFile => Ok(password_file::read(Lines::new(text))),
            Self::DynamicSecurity => read_json(text),
        }
    }

    /// As the API spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Csv => "csv",
            Self::PasswordFile => "password_file",
            Self::DynamicSecurity => "dynamic_security",
        }
    }
}

/// Says what `count` plain passwords cost, if there are any.
pub fn slow_hash_note(count: u64) -> Option<String> {
    let seconds = (count * SLOW_HASH_MILLIS).div_ceil(1000);
    let time = humantime::format_duration(Duration::from_secs(seconds));
    (count > 0).then(|| {
        format!(
            "Plain passwords: {count}. Hashing them takes about {time}, and as long again when all \
             of them log in. Generated passwords need no slow hash."
        )
    })
}

fn read_json<'a>(mut text: impl Read) -> Result<List<'a>, Error> {
    let mut bytes = Vec::new();
    text.read_to_end(&mut bytes)?;
    let file = dynamic_security::read(&bytes).map_err(Error::File)?;
    let entries = file.rows.into_iter().map(|row| {
        let (name, record) = match row {
            Row::Role(name, role) => (name, Record::Role(role)),
            Row::User(name, user) => (name, Record::User(user.into())),
        };
        Ok(Entry { line: None, name, record })
    });
    Ok(List { entries: Box::new(entries), notes: file.notes })
}

impl From<User> for ListedUser {
    fn from(user: User) -> Self {
        Self {
            password: user.password.map_or(Password::Unwanted, Password::Hash),
            tenant: user.tenant,
            roles: Some(user.roles),
            client_id: Some(user.client_id),
            is_disabled: Some(user.is_disabled),
        }
    }
}

#[cfg(test)]
mod tests;
