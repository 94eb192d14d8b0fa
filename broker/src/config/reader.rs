//! Hands each section its values. The keys that the sections ask for are the valid ones, so
//! whatever is left over is a mistake, and can be matched against them.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::PathBuf;

use toml::{Table, Value};

use super::error::Mistakes;
use super::source::{Source, entry_path, key_path};
use super::value;

pub(super) struct Reader<'a> {
    source: &'a Source,
    pub valid: RefCell<BTreeSet<String>>,
    /// The section and name of each key in a section that was opened.
    pub present: RefCell<Vec<(String, &'a str)>>,
    mistakes: RefCell<Mistakes>,
}

impl<'a> Reader<'a> {
    pub fn new(source: &'a Source) -> Self {
        let (valid, present, mistakes) = Default::default();
        Self { source, valid, present, mistakes }
    }

    pub fn root(&self) -> Section<'_, 'a> {
        self.open(String::new(), Some(&self.source.table))
    }

    pub fn finish(self) -> Mistakes {
        let (valid, mut mistakes) = (self.valid.into_inner(), self.mistakes.into_inner());
        for (section, key) in self.present.into_inner() {
            let path = key_path(&section, key);
            if !valid.contains(&path) {
                mistakes.add(path, format!("unknown key; {}", advise(&section, key, &valid)));
            }
        }
        mistakes
    }

    fn open(&self, path: String, table: Option<&'a Table>) -> Section<'_, 'a> {
        let keys = table.into_iter().flat_map(Table::keys);
        self.present.borrow_mut().extend(keys.map(|key| (path.clone(), key.as_str())));
        Section { reader: self, path, table }
    }
}

/// One table of the config, which may be absent. A bad value is noted and reads as absent.
pub(super) struct Section<'r, 'a> {
    reader: &'r Reader<'a>,
    path: String,
    table: Option<&'a Table>,
}

impl<'a> Section<'_, 'a> {
    pub fn get<T>(
        &self,
        key: &str,
        parse: impl FnOnce(&'a Value) -> Result<T, String>,
    ) -> Option<T> {
        let path = key_path(&self.path, key);
        self.reader.valid.borrow_mut().insert(path.clone());
        let parsed = parse(self.table?.get(key)?);
        parsed.map_err(|message| self.reader.mistakes.borrow_mut().add(path, message)).ok()
    }

    pub fn is_present(&self) -> bool {
        self.table.is_some()
    }

    /// Overwrites a default if the key is there.
    pub fn set<T>(
        &self,
        key: &str,
        parse: impl FnOnce(&'a Value) -> Result<T, String>,
        field: &mut T,
    ) {
        if let Some(value) = self.get(key, parse) {
            *field = value;
        }
    }

    pub fn require<T>(
        &self,
        key: &str,
        parse: impl FnOnce(&'a Value) -> Result<T, String>,
    ) -> Option<T> {
        if self.table.is_some_and(|table| !table.contains_key(key)) {
            self.reader.mistakes.borrow_mut().add(key_path(&self.path, key), "must be set");
        }
        self.get(key, parse)
    }

    pub fn path(&self, key: &str) -> Option<PathBuf> {
        self.get(key, value::path).map(|path| self.resolve(path))
    }

    /// Starts a relative path at the config file's folder.
    pub fn resolve(&self, path: PathBuf) -> PathBuf {
        self.reader.source.folder().join(path)
    }

    pub fn section(&self, key: &str) -> Self {
        let path = key_path(&self.path, key);
        let table = self.get(key, |value| {
            value.as_table().ok_or_else(|| format!("must be a section, written [{path}]"))
        });
        self.reader.open(path, table)
    }

    /// Reads each entry of a `[[list]]`.
    pub fn list<T>(&self, key: &str, read: impl Fn(&Self) -> Option<T>) -> Option<Vec<T>> {
        let path = key_path(&self.path, key);
        let tables = self.get(key, |value| {
            let tables =
                value.as_array().and_then(|list| list.iter().map(Value::as_table).collect());
            tables.ok_or_else(|| format!("must be a list of sections, each written [[{path}]]"))
        });
        let tables: Vec<&Table> = tables.or_else(|| {
            // Learn an entry's keys all the same, to suggest them.
            read(&self.reader.open(entry_path(&path, 0), None));
            None
        })?;
        let entries = tables.into_iter().enumerate();
        let open = |(index, table)| self.reader.open(entry_path(&path, index), Some(table));
        Some(entries.map(open).filter_map(|entry| read(&entry)).collect())
    }
}

/// Suggests the same name in another section, or else the most similar name in this one.
fn advise(section: &str, key: &str, valid: &BTreeSet<String>) -> String {
    let split = valid.iter().map(|path| path.rsplit_once('.').unwrap_or(("", path)));
    let here: Vec<_> = split.clone().filter(|&(at, _)| at == section).map(|(_, key)| key).collect();
    let elsewhere: Vec<_> = split
        .filter(|&(at, name)| name == key && !at.is_empty())
        .map(|(at, name)| format!("{at}.{name}"))
        .collect();
    if !elsewhere.is_empty() {
        return format!("did you mean {}?", elsewhere.join(" or "));
    }
    match value::nearest(key, &here) {
        Some(nearest) => format!("did you mean {}?", key_path(section, nearest)),
        None => format!("the keys here are {}", here.join(", ")),
    }
}
