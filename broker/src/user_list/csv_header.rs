//! The header row of a CSV file, which says what separates the cells and what each one holds.

use std::collections::VecDeque;
use std::io::Read;

use csv::{Reader, ReaderBuilder, StringRecord};

use super::Error;
use super::lines::Lines;

const SEPARATORS: [u8; 4] = *b",;\t|";

/// A report may have a title and a date above its header.
const MAX_LINES_ABOVE: usize = 20;

const NO_HEADER: &str = "the first row must be a header with the column `name`, and any of \
    password, password_hash, tenant, roles, client_id and disabled";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Column {
    Name,
    Password,
    PasswordHash,
    Tenant,
    Roles,
    ClientId,
    Disabled,
}

pub struct Header {
    /// `None` for a column without a heading, which must be empty.
    pub columns: Vec<Option<Column>>,
    pub headings: StringRecord,
    pub splitter: Splitter,
}

/// Splits one line at a time, so that a quote that is never closed cannot swallow the rows below it.
pub struct Splitter(Reader<VecDeque<u8>>);

impl Header {
    /// `notes` is told of the lines that are skipped.
    pub fn read(lines: &mut Lines<impl Read>, notes: &mut Vec<String>) -> Result<Self, Error> {
        let mut first = None;
        while let Some((number, line)) = lines.next()? {
            let at_line = |cause| Error::Line(number, cause);
            let line = text(line).map_err(at_line)?;
            // Excel reads `sep=;` as the name of the separator.
            if is_blank(line) || line.trim_start_matches('"').starts_with("sep=") {
                continue;
            }
            if let Some((splitter, headings)) = as_header(line) {
                let columns = columns(&headings).map_err(at_line)?;
                return Ok(Self { columns, headings, splitter });
            }
            first.get_or_insert(number);
            notes.push(format!("Line {number} is above the header, and is skipped."));
            if notes.len() > MAX_LINES_ABOVE {
                break;
            }
        }
        let empty = || Error::File("the file has no users".into());
        Err(first.map_or_else(empty, |number| Error::Line(number, NO_HEADER.into())))
    }

    /// Whether it is typed with spaces around the separators. Then no cell's outer spaces count.
    pub fn is_padded(&self) -> bool {
        self.headings.iter().skip(1).any(|it| it.starts_with(' '))
    }
}

impl Splitter {
    fn new(separator: u8) -> Self {
        let mut settings = ReaderBuilder::new();
        settings.delimiter(separator).has_headers(false).flexible(true);
        Self(settings.from_reader(VecDeque::new()))
    }

    /// `line` must not be empty.
    pub fn split(&mut self, line: &str, cells: &mut StringRecord) -> Result<(), String> {
        self.0.get_mut().extend(line.as_bytes());
        self.0.get_mut().push_back(b'\n');
        self.0.read_record(cells).map_err(|error| error.to_string())?;
        if cells.as_slice().ends_with('\n') {
            return Err("a quote is not closed; a cell cannot go on in the next line".into());
        }
        Ok(())
    }
}

impl Column {
    /// `Client ID`, `client-id` and `clientId` are all `client_id`.
    fn of(heading: &str) -> Option<Self> {
        let letters = heading.chars().filter(|it| !it.is_whitespace() && !"_-\"".contains(*it));
        Some(match &*String::from_iter(letters).to_lowercase() {
            "name" | "user" | "username" => Self::Name,
            "password" => Self::Password,
            "passwordhash" => Self::PasswordHash,
            "tenant" => Self::Tenant,
            "roles" | "role" => Self::Roles,
            "clientid" => Self::ClientId,
            "disabled" => Self::Disabled,
            _ => return None,
        })
    }

    pub fn heading(self) -> &'static str {
        match self {
            Self::Name => "name",
            Self::Password => "password",
            Self::PasswordHash => "password_hash",
            Self::Tenant => "tenant",
            Self::Roles => "roles",
            Self::ClientId => "client_id",
            Self::Disabled => "disabled",
        }
    }
}

/// Files that have been joined keep their byte order marks, and DOS ends a file with Ctrl-Z.
pub fn text(line: &[u8]) -> Result<&str, String> {
    let text = str::from_utf8(line).ok().filter(|it| !it.contains('\0'));
    let text = text.ok_or("this is not UTF-8 text; save the file as CSV in UTF-8")?;
    Ok(text.trim_start_matches('\u{feff}').trim_end_matches('\x1a'))
}

/// A spreadsheet saves an empty row as its separators, and text from a chat keeps its code fence.
pub fn is_blank(line: &str) -> bool {
    line.starts_with("```") || line.chars().all(|it| it.is_whitespace() || ",;|\"".contains(it))
}

/// The separator is the one with which the line has a column for names.
fn as_header(line: &str) -> Option<(Splitter, StringRecord)> {
    SEPARATORS.into_iter().find_map(|separator| {
        let (mut splitter, mut headings) = (Splitter::new(separator), StringRecord::new());
        splitter.split(line, &mut headings).ok()?;
        let has_name = headings.iter().any(|it| Column::of(it) == Some(Column::Name));
        has_name.then_some((splitter, headings))
    })
}

fn columns(headings: &StringRecord) -> Result<Vec<Option<Column>>, String> {
    let columns = Vec::from_iter(headings.iter().map(Column::of));
    // A file without a header may have the row `user,secret`.
    let may_be_a_row =
        columns.iter().flatten().count() == 1 && headings.iter().any(|it| it.trim() == "user");
    for (index, (heading, column)) in headings.iter().map(str::trim).zip(&columns).enumerate() {
        match column {
            Some(known) if columns[..index].contains(column) => {
                return Err(format!("two columns stand for `{}`", known.heading()));
            }
            None if heading.is_empty() => {}
            None if may_be_a_row => {
                return Err(format!("column {} is unknown; {NO_HEADER}", index + 1));
            }
            None => {
                let heading = &heading[..heading.floor_char_boundary(80)];
                return Err(format!("the column {heading:?} is unknown; {NO_HEADER}"));
            }
            Some(_) => {}
        }
    }
    Ok(columns)
}
