//! Reads a `mosquitto.conf` and the files that it includes.

use std::fmt;
use std::fs;
use std::path::{self, Path, PathBuf};
use std::rc::Rc;
use std::str::FromStr;

use super::Error;

pub struct Directive {
    pub name: String,
    /// The rest of the line. It may be a password, so no message quotes it.
    value: String,
    pub place: Place,
    /// Its turn among the directives of all files.
    pub order: usize,
}

#[derive(Clone, Debug)]
pub struct Place {
    file: Rc<Path>,
    line: usize,
}

pub fn read(file: &Path) -> Result<Vec<Directive>, Error> {
    let mut all = Vec::new();
    for directive in read_one(file)? {
        if directive.name != "include_dir" {
            all.push(directive);
            continue;
        }
        for included in list(&directive)? {
            all.extend(read_one(&included)?);
        }
    }
    all.iter_mut().enumerate().for_each(|(order, directive)| directive.order = order);
    Ok(all)
}

fn read_one(file: &Path) -> Result<Vec<Directive>, Error> {
    let bytes = fs::read(file).map_err(|cause| Error::File { path: file.into(), cause })?;
    // Comments may be in any encoding.
    let text = String::from_utf8_lossy(&bytes).replace("\r\n", "\n");
    let file: Rc<Path> = file.into();
    let mut directives = Vec::new();
    for (line, text) in (1..).zip(text.trim_start_matches('\u{feff}').split(['\n', '\r'])) {
        let (text, place) = (text.trim(), Place { file: file.clone(), line });
        if text.contains('\0') {
            return Err(Error::Line(place, "this is not UTF-8; save the file as that".into()));
        }
        if text.is_empty() || text.starts_with('#') {
            continue;
        }
        let (name, value) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
        // The options of a plugin have any name.
        let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "_.".contains(c);
        if !name.chars().all(is_plain) && !name.contains("_opt_") {
            let advice = "expected a directive: a name in lower case, a space and a value";
            return Err(Error::Line(place, advice.into()));
        }
        directives.push(Directive {
            name: name.into(),
            value: value.trim().into(),
            place,
            order: 0,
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

    /// Absolute, since the new config file may be anywhere.
    pub fn path(&self) -> Result<String, Error> {
        if self.value.contains(char::REPLACEMENT_CHARACTER) {
            return Err(self.error("the path is not UTF-8"));
        }
        let path = path::absolute(&self.value).map_err(|_| self.error("must be a path"))?;
        path.into_os_string().into_string().map_err(|_| self.error("the path is not UTF-8"))
    }

    pub fn error(&self, message: impl fmt::Display) -> Error {
        Error::Line(self.place.clone(), format!("{}: {message}", self.name.escape_debug()))
    }
}

/// Escaped, since it ends up in a comment.
impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file.to_string_lossy().escape_debug(), self.line)
    }
}
