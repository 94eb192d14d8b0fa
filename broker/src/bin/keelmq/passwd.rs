//! `keelmq passwd`.

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use keelmq::{PasswordFile, PasswordScheme};

use crate::error::Error;

#[derive(clap::Args)]
pub struct Options {
    /// The password file, which is made if it is missing
    file: PathBuf,
    user: String,
    /// Remove the user
    #[arg(long, conflicts_with = "scram")]
    delete: bool,
    /// Store it for SCRAM-SHA-256, instead of as Argon2id
    #[arg(long)]
    scram: bool,
}

pub fn passwd(Options { file: path, user, delete, scram }: Options) -> Result<(), Error> {
    let file = PasswordFile::new(&path);
    let result = if delete {
        file.delete(&user)
    } else {
        let password = read_password();
        let password =
            password.map_err(|cause| Error::Input { name: "a password".into(), cause })?;
        let scheme = if scram { PasswordScheme::Scram } else { PasswordScheme::Argon2id };
        file.set(&user, password.as_bytes(), scheme)
    };
    result.map_err(|cause| Error::Edit { path, cause })
}

/// Asks twice on a terminal, and otherwise takes the first line of standard input.
pub fn read_password() -> io::Result<String> {
    let password = if io::stdin().is_terminal() {
        let password = rpassword::prompt_password("Password: ")?;
        if rpassword::prompt_password("Again: ")? != password {
            return Err(io::Error::other("the two differ"));
        }
        password
    } else {
        io::stdin().lines().next().transpose()?.unwrap_or_default()
    };
    if password.is_empty() { Err(io::Error::other("it is empty")) } else { Ok(password) }
}
