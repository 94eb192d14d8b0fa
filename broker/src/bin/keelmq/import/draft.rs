//! The config file that is being written.

use toml::Value;

use super::directive::Directive;

/// Without this line, a config that has no listener gets the default one on loopback.
const NO_LISTENERS: &str = "listeners = [] # Delete this line once the file has a listener.";

#[derive(Default)]
pub struct Draft {
    pub node: Keys,
    pub listeners: Vec<Section>,
    pub auth: Keys,
    pub limits: Keys,
    pub admin: Keys,
    pub log: Keys,
    pub bridges: Vec<Section>,
    pub notes: Notes,
}

/// A listener or a bridge.
pub struct Section {
    pub keys: Keys,
    /// If there is any reason, the section is commented out, with the reasons above it.
    pub disabled_by: Vec<DisableReason>,
}

/// Why a section is commented out: a line of Mosquitto's config, and what to do about it.
#[derive(Clone)]
pub struct DisableReason(String);

/// In the order in which they were first set.
#[derive(Clone, Default)]
pub struct Keys(Vec<(&'static str, Value)>);

#[derive(Default)]
pub struct Notes(Vec<(usize, String)>);

impl Draft {
    pub fn has_enabled_listener(&self) -> bool {
        self.listeners.iter().any(|listener| listener.disabled_by.is_empty())
    }

    /// The whole file. If no listener is enabled, the broker refuses to start with it.
    pub fn file(&self) -> String {
        let mut file =
            String::from("# Imported from Mosquitto. Test it with `keelmq check -c FILE`.\n");
        file.extend(self.notes.lines().map(|note| format!("# {note}\n")));
        if !self.has_enabled_listener() {
            file += &format!("\n{NO_LISTENERS}\n");
        }
        file + &self.sections()
    }

    pub fn sections(&self) -> String {
        let mut text = self.node.table("[node]");
        text.extend(self.listeners.iter().map(|listener| listener.table("[[listeners]]")));
        text += &self.auth.table("[auth]");
        text += &self.limits.table("[limits]");
        text += &self.admin.table("[admin]");
        text += &self.log.table("[log]");
        text.extend(self.bridges.iter().map(|bridge| bridge.table("[[bridges]]")));
        text
    }
}

impl Section {
    fn table(&self, header: &str) -> String {
        let table = self.keys.table(header);
        if self.disabled_by.is_empty() {
            return table;
        }
        let reasons =
            self.disabled_by.iter().map(|DisableReason(why)| format!("# Held back by {why}\n"));
        // By line and not by key, since a value may take several lines.
        let lines = table.trim_start().lines().map(|line| format!("#{line}\n"));
        format!("\n{}", String::from_iter(reasons.chain(lines)))
    }
}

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

    fn table(&self, header: &str) -> String {
        if self.0.is_empty() {
            return String::new();
        }
        let entries = self.0.iter().map(|(key, value)| match value {
            Value::Array(tables) if tables.iter().any(Value::is_table) => {
                let rows = tables.iter().map(|table| format!("    {table},\n"));
                format!("{key} = [\n{}]\n", String::from_iter(rows))
            }
            _ => format!("{key} = {value}\n"),
        });
        format!("\n{header}\n{}", String::from_iter(entries))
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

    /// For a directive without which a listener or a bridge must not be enabled.
    #[must_use]
    pub fn disable(&mut self, directive: &Directive, why: &str) -> DisableReason {
        self.left_out(directive, &format!("{why}; what relies on it is commented out"));
        DisableReason(format!("{}: {}: {why}", directive.location, directive.name.escape_debug()))
    }

    /// For what no one line has caused.
    pub fn remark(&mut self, text: &str) {
        let note = (usize::MAX, text.into());
        if !self.0.contains(&note) {
            self.0.push(note);
        }
    }

    /// A part of a command that a note tells the operator to run.
    pub fn shell_word(text: &str) -> String {
        if text.chars().all(|c| c.is_ascii_alphanumeric() || "/=._-".contains(c)) {
            return text.into();
        }
        // A control character would end the comment that the note is in.
        format!("'{}'", text.replace('\'', r"'\''").replace(char::is_control, "?"))
    }

    /// In the order of the input.
    pub fn lines(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(_, line)| line.as_str())
    }

    fn add(
        &mut self,
        Directive { name, location, order, .. }: &Directive,
        verdict: &str,
        why: &str,
    ) {
        let note = (*order, format!("{location}: {}: {verdict}: {why}", name.escape_debug()));
        if let Err(at) = self.0.binary_search(&note) {
            self.0.insert(at, note);
        }
    }
}
