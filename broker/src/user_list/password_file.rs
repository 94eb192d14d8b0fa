//! A password file, read by the same rules as `auth.password_file`.

use std::io::Read;
use std::iter;

use keelmq_storage::directory::Name;

use super::lines::Lines;
use super::{Entry, Error, List, ListedUser, Password, Record};
use crate::auth::{line_content, secrets, split_entry};
use crate::directory_limits as limits;

pub fn read<'a>(mut lines: Lines<impl Read + 'a>) -> List<'a> {
    let entries = iter::from_fn(move || next_entry(&mut lines).transpose());
    List { entries: Box::new(entries), notes: Vec::new() }
}

fn next_entry(lines: &mut Lines<impl Read>) -> Result<Option<Entry>, Error> {
    while let Some((number, line)) = lines.next()? {
        let at_line = |cause| Error::Line(number, cause);
        if let Some(text) = line_content(line).map_err(at_line)? {
            let (name, user) = user(text).map_err(at_line)?;
            return Ok(Some(Entry { line: Some(number), name, record: Record::User(user) }));
        }
    }
    Ok(None)
}

fn user(line: &str) -> Result<(Name, ListedUser), String> {
    let (name, hash) = split_entry(line).ok_or("a line of a password file is USER:HASH")?;
    secrets::check_hash(hash)?;
    let user = ListedUser { password: Password::Hash(hash.into()), ..ListedUser::default() };
    Ok((limits::name("user name", name)?, user))
}
