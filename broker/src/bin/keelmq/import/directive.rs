//! Reads a `mosquitto.conf` and the files that it includes.

use std::collections::HashMap;
use std::fmt;
use std::fs;
use std::path::{self, Path, PathBuf};
use std::rc::Rc;
use std::str::FromStr;

use super::error::{Error, Location};

pub struct Directive {
    pub name: String,
    /// The rest of the line. It may be a password, so no message quotes it.
    value: String,
    pub location: Location,
    /// Its position among the directives of all files.
    pub order: usize,
    /// 0 in the main file. Included files count from 1, in the order in which they are read.
    pub file_number: usize,
}

pub fn read(file: &Path) -> Result<Vec<Directive>, Error> {
    let (mut all, mut file_number) = (Vec::new(), 0);
    for directive in read_one(file, 0)? {
        if directive.name != "include_dir" {
            all.push(directive);
            continue;
        }
        for included in list(&directive)? {
            file_number += 1;
            all.extend(read_one(&included, file_number)?);
        }
    }
    all.iter_mut().enumerate().for_each(|(order, directive)| directive.order = order);
    Ok(all)
}

/// Removes each line that a later one of the same name replaces.
pub fn drop_replaced(lines: &mut Vec<&Directive>) {
    let last = HashMap::<_, _>::from_iter(lines.iter().map(|&line| (&line.name, line.order)));
    lines.retain(|line| line.adds_up() || last[&line.name] == line.order);
}

/// Removes all lines with one of these names, and returns the last, which overrides the others.
pub fn take<'a>(lines: &mut Vec<&'a Directive>, names: &str) -> Option<&'a Directive> {
    lines.extract_if(.., |line| line.is_among(names)).last()
}

/// The same, but returns the line only if it turns its setting on.
pub fn take_if_true<'a>(
    lines: &mut Vec<&'a Directive>,
    name: &str,
) -> Result<Option<&'a Directive>, Error> {
    let Some(line) = take(lines, name) else { return Ok(None) };
    Ok(line.flag()?.then_some(line))
}

fn read_one(file: &Path, file_number: usize) -> Result<Vec<Directive>, Error> {
    let bytes = fs::read(file).map_err(|cause| Error::File { path: file.into(), cause })?;
    // Comments may be in any encoding.
    let text = String::from_utf8_lossy(&bytes);
    let file: Rc<Path> = file.into();
    let mut directives = Vec::new();
    for (line, text) in (1..).zip(text.trim_start_matches('\u{feff}').split('\n')) {
        let location = Location { file: file.clone(), line };
        if text.contains('\0') {
            return Err(Error::Line(location, "this is not UTF-8; save the file as that".into()));
        }
        // An editor may show a directive after it, where Mosquitto sees the rest of a comment.
        if text.trim_end().contains('\r') {
            let advice = "Mosquitto does not end a line at a lone carriage return; save the file \
                          with LF or CRLF line endings";
            return Err(Error::Line(location, advice.into()));
        }
        let text = text.trim();
        if text.is_empty() || text.starts_with('#') {
            continue;
        }
        let (name, value) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
        // The options of a plugin have any name.
        let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "_.".contains(c);
        if !name.chars().all(is_plain) && !name.contains("_opt_") {
            let advice = "expected a directive: a name in lower case, a space and a value";
            return Err(Error::Line(location, advice.into()));
        }
        directives.push(Directive {
            name: if name == "maximum_qos" { "max_qos" } else { name }.into(),
            value: value.trim().into(),
            location,
            order: 0,
            file_number,
        });
    }
    Ok(directives)
}

/// The `.conf` files of an `include_dir`, in Mosquitto's order: `A.conf`, `a.conf`, `B.conf`.
fn list(directive: &Directive) -> Result<Vec<PathBuf>, Error> {
    let folder = directive.path()?;
    let entries =
        fs::read_dir(&folder).and_then(|entries| entries.map(|it| Ok(it?.path())).collect());
    let mut files: Vec<PathBuf> =
        entries.map_err(|cause| directive.error(format!("cannot read {folder}: {cause}")))?;
    files.retain(|file| file.extension().is_some_and(|it| it == "conf"));
    files.sort_by_cached_key(|file| {
        let bytes = file.as_os_str().as_encoded_bytes().iter();
        bytes.map(|&byte| (byte.to_ascii_uppercase(), byte)).collect::<Vec<_>>()
    });
    Ok(files)
}

impl Directive {
    /// `names` are separated by spaces.
    pub fn is_among(&self, names: &str) -> bool {
        names.split(' ').any(|name| name == self.name)
    }

    /// Whether a second line of this name adds to the first, and does not replace it.
    fn adds_up(&self) -> bool {
        self.is_among("include_dir log_dest log_type websockets_origin")
            || self.name.contains("plugin")
            || self.name.contains("_opt_")
    }

    /// Up to a comment. As in Mosquitto, only a path or a text takes the whole rest of its line.
    pub fn words(&self) -> impl Iterator<Item = &str> {
        self.value.split_whitespace().take_while(|word| !word.starts_with('#'))
    }

    pub fn word(&self) -> &str {
        self.words().next().unwrap_or_default()
    }

    /// The whole rest of the line.
    pub fn text(&self) -> Result<&str, Error> {
        let is_text = !self.value.is_empty() && !self.value.contains(char::REPLACEMENT_CHARACTER);
        is_text.then_some(&*self.value).ok_or_else(|| self.error("needs a value in UTF-8"))
    }

    pub fn flag(&self) -> Result<bool, Error> {
        match self.word() {
            "true" | "1" => Ok(true),
            "false" | "0" => Ok(false),
            _ => Err(self.error("must be true or false")),
        }
    }

    pub fn number<T: FromStr>(&self) -> Result<T, Error> {
        self.word().parse().map_err(|_| self.error("must be a whole number within its range"))
    }

    pub fn path(&self) -> Result<String, Error> {
        self.absolute(&self.value)
    }

    /// Whether the value ends in a file of this name, whatever its extension.
    pub fn names_file(&self, stem: &str) -> bool {
        // The name of the plugin comes first there.
        let start = if self.name == "plugin_load" { self.word().len() } else { 0 };
        let file = self.value[start..].trim_start().rsplit(['/', '\\']).next().unwrap_or_default();
        file.split('.').next() == Some(stem)
    }

    /// Whether the value starts with a drive, such as `C:\`.
    pub fn has_windows_path(&self) -> bool {
        matches!(self.value.as_bytes(), [b'A'..=b'Z' | b'a'..=b'z', b':', b'\\' | b'/', ..])
    }

    /// For a path on this line, since the new config file may be anywhere.
    pub fn absolute(&self, path: &str) -> Result<String, Error> {
        if path.contains(char::REPLACEMENT_CHARACTER) {
            return Err(self.error("the path is not UTF-8"));
        }
        let path = path::absolute(path).map_err(|_| self.error("must be a path"))?;
        path.into_os_string().into_string().map_err(|_| self.error("the path is not UTF-8"))
    }

    pub fn error(&self, message: impl fmt::Display) -> Error {
        Error::Line(self.location.clone(), format!("{}: {message}", self.name.escape_debug()))
    }
}
