//! Generates the passwords that a CSV file lacks before it is sent, so that the broker gets only their
//! hashes.

use std::borrow::Cow;
use std::io::{self, Write};

use csv::{QuoteStyle, WriterBuilder};

use super::csv_header::Column;
use super::csv_rows::NO_PASSWORD;
use super::{Entry, Error, List, ListedUser, Password, Record, spreadsheet};
use crate::auth::secrets;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Generated {
    pub passwords: u64,
    /// How many of their names have got an apostrophe, so that they do not run as formulas.
    pub escaped_names: u64,
}

/// Writes `list` to `hashed` as CSV, with each user on the line that it came from, and the names and
/// new passwords to `passwords`. A user that `has_password` gets none.
pub fn generate_passwords(
    list: List<'_>,
    has_password: impl Fn(&str) -> bool,
    hashed: impl Write,
    passwords: impl Write,
) -> Result<Generated, Error> {
    let mut hashed =
        WriterBuilder::new().flexible(true).quote_style(QuoteStyle::Always).from_writer(hashed);
    // Where a semicolon separates cells, it could start a formula. This has it put in quotes.
    let mut passwords = WriterBuilder::new().comment(Some(b';')).from_writer(passwords);
    write(&mut passwords, ["name", "password"])?;
    let (mut generated, mut last_line) = (Generated::default(), 0);
    for entry in list.entries {
        let Entry { line, name, record: Record::User(mut user) } = entry? else { continue };
        if user.password == Password::Missing && !has_password(&name) {
            let ((password, hash), cell) =
                (secrets::generate_password()?, spreadsheet::escape(&name));
            write(&mut passwords, [&*cell, &password])?;
            user.password = Password::Hash(hash.into());
            generated.passwords += 1;
            generated.escaped_names += u64::from(*cell != *name);
        }
        let cells = cells(&name, &user);
        if last_line == 0 {
            write(&mut hashed, cells.iter().map(|(column, _)| column.heading()))?;
            last_line = 1;
        }
        let line = line.unwrap_or(last_line + 1);
        (last_line + 1..line).try_for_each(|_| write(&mut hashed, [""]))?;
        write(&mut hashed, cells.iter().map(|(_, cell)| &**cell))?;
        last_line = line;
    }
    hashed.flush()?;
    passwords.flush()?;
    Ok(generated)
}

/// All users of one file have the same columns.
fn cells<'a>(name: &'a str, user: &'a ListedUser) -> Vec<(Column, Cow<'a, str>)> {
    let (password, hash) = match &user.password {
        Password::Missing => ("", ""),
        Password::Unwanted => ("", NO_PASSWORD),
        Password::Plain(password) => (&**password, ""),
        Password::Hash(hash) => ("", &**hash),
    };
    let text = |name: Option<&'a str>| spreadsheet::escape(name.unwrap_or_default());
    let roles = user.roles.as_ref().map(|it| spreadsheet::escape(&it.join(";")).into_owned());
    let cells = [
        (Column::Name, Some(text(Some(name)))),
        (Column::Password, Some(password.into())),
        (Column::PasswordHash, Some(hash.into())),
        (Column::Tenant, Some(text(user.tenant.as_deref()))),
        (Column::Roles, roles.map(Cow::from)),
        (Column::ClientId, user.client_id.as_ref().map(|it| text(it.as_deref()))),
        (Column::Disabled, user.is_disabled.map(|it| it.to_string().into())),
    ];
    cells.into_iter().filter_map(|(column, cell)| Some((column, cell?))).collect()
}

fn write<'a>(
    file: &mut csv::Writer<impl Write>,
    cells: impl IntoIterator<Item = &'a str>,
) -> io::Result<()> {
    Ok(file.write_record(cells)?)
}
