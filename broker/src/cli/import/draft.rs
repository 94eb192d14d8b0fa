//! The config file that is being written.

use std::fmt;

use toml::Value;

use super::directive::Directive;

#[derive(Default)]
pub struct Draft {
    pub node: Keys,
    /// Those that are held back are written as comments.
    pub listeners: Vec<(Keys, bool)>,
    pub auth: Keys,
    pub limits: Keys,
    pub log: Keys,
    pub bridges: Vec<(Keys, bool)>,
    pub notes: Notes,
}

/// In the order in which they were first set.
#[derive(Clone, Default)]
pub struct Keys(Vec<(&'static str, Value)>);

#[derive(Default)]
pub struct Notes(Vec<(usize, String)>);

impl Keys {
    pub fn set(&mut self, key: &'static str, value: impl Into<Value>) {
        match self.0.iter_mut().find(|(known, _)| *known == key) {
            Some((_, old)) => *old = value.into(),
            None => self.0.push((key, value.into())),
        }
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.0.iter().find(|(known, _)| *known == key).map(|(_, value)| value)
    }

    pub fn retain(&mut self, is_kept: impl Fn(&str) -> bool) {
        self.0.retain(|(key, _)| is_kept(key));
    }

    fn write(&self, f: &mut fmt::Formatter<'_>, margin: &str, header: &str) -> fmt::Result {
        if !self.0.is_empty() {
            writeln!(f, "\n{margin}{header}")?;
        }
        self.0.iter().try_for_each(|(key, value)| match value {
            Value::Array(tables) if tables.iter().any(Value::is_table) => {
                writeln!(f, "{margin}{key} = [")?;
                tables.iter().try_for_each(|table| writeln!(f, "{margin}    {table},"))?;
                writeln!(f, "{margin}]")
            }
            _ => writeln!(f, "{margin}{key} = {value}"),
        })
    }
}

impl Notes {
    /// For a directive that has no counterpart.
    pub fn left_out(&mut self, directive: &Directive, why: &str) {
        self.add(directive, "not carried over", why);
    }

    /// For one whose counterpart does not mean quite the same.
    pub fn differs(&mut self, directive: &Directive, how: &str) {
        self.add(directive, "differs", how);
    }

    /// In the order of the input.
    pub fn lines(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(_, line)| line.as_str())
    }

    fn add(&mut self, Directive { name, place, order, .. }: &Directive, verdict: &str, why: &str) {
        let note = (*order, format!("{place}: {}: {verdict}: {why}", name.escape_debug()));
        if let Err(at) = self.0.binary_search(&note) {
            self.0.insert(at, note);
        }
    }
}

impl fmt::Display for Draft {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "# Imported from Mosquitto. Test it with `keelmq check -c FILE`.")?;
        self.notes.lines().try_for_each(|note| writeln!(f, "# {note}"))?;
        self.node.write(f, "", "[node]")?;
        for (listener, is_held) in &self.listeners {
            listener.write(f, if *is_held { "#" } else { "" }, "[[listeners]]")?;
        }
        self.auth.write(f, "", "[auth]")?;
        self.limits.write(f, "", "[limits]")?;
        self.log.write(f, "", "[log]")?;
        self.bridges.iter().try_for_each(|(bridge, is_held)| {
            bridge.write(f, if *is_held { "#" } else { "" }, "[[bridges]]")
        })
    }
}
