//! Finds the dynamic-security plugin, whose clients become stored users.

use super::directive::Directive;
use super::draft::{DisableReason, Notes};
use super::error::Error;

const FILE_STEM: &str = "mosquitto_dynamic_security";
/// The options that follow one of these are its own.
const LOADS: &str = "plugin auth_plugin global_plugin plugin_load";

/// Each line that loads the plugin.
pub struct DynamicSecurity<'a>(Vec<Instance<'a>>);

struct Instance<'a> {
    line: &'a Directive,
    config_file: Option<&'a Directive>,
}

impl<'a> DynamicSecurity<'a> {
    pub fn find(lines: &'a [Directive]) -> Self {
        let is_file = |line: &&Directive| {
            let key = line.name.strip_prefix("plugin_opt_").or(line.name.strip_prefix("auth_opt_"));
            key.is_some_and(|key| key.eq_ignore_ascii_case("config_file"))
        };
        let loading =
            lines.iter().filter(|line| line.is_among(LOADS) && line.names_file(FILE_STEM));
        let instances = loading.map(|line| {
            let mut options = lines[line.order + 1..].iter().take_while(|it| !it.is_among(LOADS));
            Instance { line, config_file: options.find(is_file) }
        });
        Self(instances.collect())
    }

    /// Removes the plugin's lines, and returns the one that turns it on.
    pub fn take(&self, lines: &mut Vec<&'a Directive>) -> Option<&'a Directive> {
        let is_option = |line: &Directive| {
            self.0.iter().filter_map(|it| it.config_file).any(|it| it.order == line.order)
        };
        let own = lines.extract_if(.., |line| self.instance(line).is_some() || is_option(line));
        own.filter(|line| line.name != "plugin_load" && !is_option(line)).last()
    }

    /// Says how to load the users. Returns a reason to disable the listeners that have the plugin.
    pub fn note(
        &self,
        line: &Directive,
        notes: &mut Notes,
    ) -> Result<Option<DisableReason>, Error> {
        let Some(own) = self.instance(line).and_then(|it| it.config_file) else {
            let why = "without plugin_opt_config_file, the plugin does nothing; delete or mend it, \
                and import again";
            return Ok(Some(notes.disable(line, why)));
        };
        let file = own.path()?;
        for other in self.0.iter().filter_map(|it| it.config_file) {
            if other.path()? != file {
                let why = "listeners have different dynamic-security files, and stored users are the \
                    same on all; merge the files, and import again";
                return Ok(Some(notes.disable(line, why)));
            }
        }
        let file = Notes::shell_word(&file);
        let how = format!(
            "its clients become stored users, and nobody logs in until you load them: add `--users \
             {file}` to `keelmq import --data`, or run `keelmq users import {file}` once the broker \
             has started"
        );
        notes.differs(line, &how);
        Ok(None)
    }

    /// The one that `line` loads or uses.
    fn instance(&self, line: &Directive) -> Option<&Instance<'a>> {
        self.0.iter().find(|Instance { line: own, .. }| {
            let uses = line.name == "plugin_use" && own.name == "plugin_load";
            own.order == line.order || (uses && own.word() == line.word())
        })
    }
}
