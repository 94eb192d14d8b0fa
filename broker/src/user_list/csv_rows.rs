//! The rows of a CSV file, as users. What could be meant in two ways is refused.

use std::io::Read;
use std::iter;

use csv::StringRecord;
use keelmq_storage::directory::Name;

use super::csv_header::{self, Column, Header};
use super::lines::Lines;
use super::{Entry, Error, List, ListedUser, Password, Record, spreadsheet};
use crate::auth::secrets;
use crate::directory_limits as limits;

/// The `password_hash` of a user that is meant to have no password.
pub const NO_PASSWORD: &str = "none";

struct Rows<R> {
    lines: Lines<R>,
    header: Header,
    cells: StringRecord,
}

struct Row<'a> {
    header: &'a Header,
    cells: &'a StringRecord,
}

pub fn read<'a>(mut lines: Lines<impl Read + 'a>) -> Result<List<'a>, Error> {
    let mut notes = Vec::new();
    let header = Header::read(&mut lines, &mut notes)?;
    let mut rows = Rows { lines, header, cells: StringRecord::new() };
    Ok(List { entries: Box::new(iter::from_fn(move || rows.next().transpose())), notes })
}

impl<R: Read> Rows<R> {
    fn next(&mut self) -> Result<Option<Entry>, Error> {
        while let Some((number, line)) = self.lines.next()? {
            let at_line = |cause| Error::Line(number, cause);
            let line = csv_header::text(line).map_err(at_line)?;
            if csv_header::is_blank(line) {
                continue;
            }
            if line.trim_start().starts_with('#') {
                let cause = "CSV has no comments; remove the line, or put its first cell in quotes";
                return Err(at_line(cause.into()));
            }
            self.header.splitter.split(line, &mut self.cells).map_err(at_line)?;
            // Files that have been joined repeat their header.
            if self.cells != self.header.headings {
                let row = Row { header: &self.header, cells: &self.cells };
                let (name, user) = row.user().map_err(at_line)?;
                return Ok(Some(Entry { line: Some(number), name, record: Record::User(user) }));
            }
        }
        Ok(None)
    }
}

impl Row<'_> {
    fn user(&self) -> Result<(Name, ListedUser), String> {
        self.check_cells()?;
        let name = limits::name("user name", self.text(Column::Name).unwrap_or_default())?;
        let tenant = self.text(Column::Tenant).filter(|it| !it.is_empty());
        let client_id = |id: &str| (!id.is_empty()).then(|| limits::name("client id", id));
        let roles = |cell: &str| {
            let names = cell.split([',', ';', '|']).map(str::trim).filter(|it| !it.is_empty());
            limits::roles_of_user(&Vec::from_iter(names))
        };
        let user = ListedUser {
            password: self.password()?,
            tenant: tenant.map(limits::tenant).transpose()?,
            roles: self.text(Column::Roles).map(roles).transpose()?,
            client_id: self
                .text(Column::ClientId)
                .map(|it| client_id(it).transpose())
                .transpose()?,
            // An empty cell enables nobody.
            is_disabled: self
                .text(Column::Disabled)
                .filter(|it| !it.is_empty())
                .map(is_true)
                .transpose()?,
        };
        Ok((name, user))
    }

    /// A password with a separator in it shifts the cells after it, so none of these quotes a cell.
    fn check_cells(&self) -> Result<(), String> {
        let (found, expected) = (self.cells.len(), self.header.columns.len());
        if found != expected {
            let hint =
                if found > expected { "; put a cell with a separator in quotes" } else { "" };
            return Err(format!("the header has {expected} cells, and this row has {found}{hint}"));
        }
        for (index, (column, cell)) in self.header.columns.iter().zip(self.cells).enumerate() {
            let text = cell.trim();
            let problem = match column {
                _ if text.is_empty() => None,
                None => return Err(format!("column {} has a value, but no heading", index + 1)),
                _ if text.starts_with('"') && !cell.starts_with('"') => {
                    Some("has a space before its quote; remove the space")
                }
                _ => spreadsheet::damage(text),
            };
            if let Some((column, problem)) = column.zip(problem) {
                return Err(format!("the cell under `{}` {problem}", column.heading()));
            }
        }
        Ok(())
    }

    fn password(&self) -> Result<Password, String> {
        let cell = self.cell(Column::Password).unwrap_or_default();
        Ok(match (cell.trim(), self.text(Column::PasswordHash).unwrap_or_default()) {
            ("", "") => Password::Missing,
            ("", hash) if hash.eq_ignore_ascii_case(NO_PASSWORD) => Password::Unwanted,
            ("", hash) => secrets::check_hash(hash).map(|()| Password::Hash(hash.into()))?,
            (password, "") if secrets::scheme_of(password).is_some() => {
                return Err("the password is a hash; name its column `password_hash`".into());
            }
            (password, "") if password != cell && !self.header.is_padded() => {
                let cause = "the password starts or ends with a space; remove the space, or give \
                             the password as a `password_hash`";
                return Err(cause.into());
            }
            (password, "") => Password::Plain(password.into()),
            _ => return Err("give only one of `password` and `password_hash`".into()),
        })
    }

    /// `None` if the file has no such column.
    fn text(&self, column: Column) -> Option<&str> {
        self.cell(column).map(|cell| spreadsheet::unescape(cell.trim()))
    }

    fn cell(&self, column: Column) -> Option<&str> {
        self.cells.get(self.header.columns.iter().position(|it| *it == Some(column))?)
    }
}

fn is_true(cell: &str) -> Result<bool, String> {
    match &*cell.to_ascii_lowercase() {
        "true" | "t" | "yes" | "y" | "1" => Ok(true),
        "false" | "f" | "no" | "n" | "0" => Ok(false),
        _ => Err("the cell under `disabled` must be true, false or empty".into()),
    }
}
