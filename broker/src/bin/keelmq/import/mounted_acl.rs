//! Rewrites an ACL file for the clients of a mount point. Mosquitto has judged their topics with the
//! prefix, and a tenant's rules are without it.

use std::fs;
use std::path::Path;

use super::error::{Error, Location};

/// What a rule has to say under a mount point.
enum Part<'a> {
    Nothing,
    Filter(&'a str),
    /// It depends on the client's names, or no filter says it.
    Unclear,
}

/// Returns the new file, and a note for each right that it lacks.
pub fn translate(path: &Path, prefix: &str) -> Result<(String, Vec<String>), Error> {
    let text =
        fs::read_to_string(path).map_err(|cause| Error::File { path: path.into(), cause })?;
    let mut file = format!("# Imported from Mosquitto, for the mount point {prefix:?}.\n");
    let mut notes = Vec::new();
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    for (number, line) in (1..).zip(text.split(['\n', '\r']).map(str::trim_ascii)) {
        let location = || Location { file: path.into(), line: number };
        let fail = |advice: &str| Error::Line(location(), advice.into());
        let (keyword, (access, filter)) = match first_word(line) {
            (word, _) if word.is_empty() || word.starts_with('#') => continue,
            ("user", name) if !name.is_empty() => {
                file += &format!("\nuser {name}\n");
                continue;
            }
            (keyword @ ("topic" | "pattern"), rest) => (keyword, rule(rest).map_err(fail)?),
            _ => return Err(fail("expected \"user NAME\", \"topic\" or \"pattern\"")),
        };
        let why = match (under(prefix, filter, keyword == "pattern"), access) {
            (Part::Nothing, _) => continue,
            (Part::Unclear, "deny") => {
                return Err(fail("write the mount point out in this denial, and run this again"));
            }
            (Part::Unclear, _) => "write the mount point out in it, for each user that it is for",
            (Part::Filter(local), _) if access != "deny" && local.starts_with('$') => {
                "in a tenant, a $ topic may have a special meaning"
            }
            (Part::Filter(local), _) => {
                file += &format!("{keyword} {access} {local}\n");
                continue;
            }
        };
        notes.push(format!("{}: {keyword}: not carried over: {why}", location()));
    }
    Ok((file, notes))
}

/// Returns its access and its filter.
fn rule(text: &str) -> Result<(&str, &str), &'static str> {
    match first_word(text) {
        ("", _) => Err("the topic filter is missing"),
        (filter, "") => Ok(("readwrite", filter)),
        rule @ ("read" | "write" | "readwrite" | "deny", _) => Ok(rule),
        _ => Err("expected read, write, readwrite or deny"),
    }
}

fn under<'a>(prefix: &str, filter: &'a str, has_names: bool) -> Part<'a> {
    let (mut rest, mut own_levels) = (filter, prefix.split('/').peekable());
    while let Some(own) = own_levels.next() {
        let (level, below) =
            rest.split_once('/').map_or((rest, None), |(it, below)| (it, Some(below)));
        let name_at =
            ["%c", "%u"].iter().filter_map(|it| level.find(it)).min().filter(|_| has_names);
        let fixed = &level[..name_at.unwrap_or(level.len())];
        // The last level of the prefix is empty if it ends in a slash. Otherwise topics go on in it.
        let is_last = own_levels.peek().is_none();
        rest = match (level, below) {
            ("#", _) => return Part::Filter(rest),
            ("+", _) if is_last => rest,
            _ if is_last && fixed.starts_with(own) => &rest[own.len()..],
            _ if name_at.is_some() && own.starts_with(fixed) => return Part::Unclear,
            (_, Some(below)) if !is_last && (level == "+" || level == own) => below,
            _ => return Part::Nothing,
        };
    }
    match rest {
        "" => Part::Nothing,
        _ if rest.starts_with([' ', '\t']) => Part::Unclear,
        _ => Part::Filter(rest),
    }
}

fn first_word(text: &str) -> (&str, &str) {
    let (word, rest) = text.split_once([' ', '\t']).unwrap_or((text, ""));
    (word, rest.trim_ascii_start())
}
