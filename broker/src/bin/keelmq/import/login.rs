//! The login and ACL directives, which become `[auth]` or a listener's `auth`.

use super::directive::{self, Directive};
use super::draft::{Keys, Notes};
use super::error::Error;
use super::plugin::DynamicSecurity;

/// A password file with no users. A listener that has it refuses every client that gives a name.
const NO_USERS: &str = "/dev/null";

/// Those of one listener, or of all.
#[derive(Clone, Copy)]
pub struct Login<'a> {
    pub allows_anonymous: Option<bool>,
    allows_empty_id: Option<bool>,
    password_file: Option<&'a Directive>,
    pub acl_file: Option<&'a Directive>,
    /// The line that turns the dynamic-security plugin on.
    pub plugin: Option<&'a Directive>,
}

impl<'a> Login<'a> {
    pub const NOBODY: Self = Self {
        allows_anonymous: Some(false),
        allows_empty_id: None,
        password_file: None,
        acl_file: None,
        plugin: None,
    };

    pub fn take(
        lines: &mut Vec<&'a Directive>,
        plugin: &DynamicSecurity<'a>,
    ) -> Result<Self, Error> {
        let anonymous = directive::take(lines, "allow_anonymous listener_allow_anonymous");
        let empty_id = directive::take(lines, "allow_zero_length_clientid");
        Ok(Self {
            allows_empty_id: empty_id.map(Directive::flag).transpose()?,
            allows_anonymous: anonymous.map(Directive::flag).transpose()?,
            password_file: directive::take(lines, "password_file"),
            acl_file: directive::take(lines, "acl_file"),
            plugin: plugin.take(lines),
        })
    }

    /// What this leaves out is taken from `shared`.
    pub fn or(self, shared: Self) -> Self {
        Self {
            allows_anonymous: self.allows_anonymous.or(shared.allows_anonymous),
            allows_empty_id: self.allows_empty_id.or(shared.allows_empty_id),
            password_file: self.password_file.or(shared.password_file),
            acl_file: self.acl_file.or(shared.acl_file),
            plugin: self.plugin.or(shared.plugin),
        }
    }

    /// The plugin judges every client's topics, also of those that it has not logged in. Roles are
    /// only for stored users, so nobody else may get in.
    pub fn leave_to_plugin(&mut self, shared: Self, notes: &mut Notes) {
        let Self { plugin: Some(plugin), allows_anonymous, password_file, acl_file, .. } =
            self.or(shared)
        else {
            return;
        };
        if allows_anonymous == Some(true) {
            self.allows_anonymous = Some(false);
            let how = "anonymous clients are refused, as only users have roles; to let them in, put \
                their rights into an acl_file, and then set allow_anonymous = true";
            notes.differs(plugin, how);
        }
        if let Some(line) = password_file {
            let why = "beside the plugin, only stored users log in; load this file with `keelmq users \
                import`, and give its users roles";
            notes.left_out(line, why);
        }
        if let Some(line) = acl_file {
            notes.left_out(line, "a stored user has only its roles; put these rules into a role");
        }
        (self.password_file, self.acl_file) = (None, None);
    }

    /// `self` has what it takes from `shared`.
    pub fn admit_only_stored_users(self, listener: &mut Keys) {
        if self.plugin.is_none() {
            return;
        }
        if self.password_file.is_some() {
            listener.set("auth.password_file", NO_USERS);
        }
        if listener.get("tls.user_from").is_some() {
            listener.set("tls.stored_users", true);
        }
    }

    pub fn write_shared(self, auth: &mut Keys) -> Result<(), Error> {
        self.plugin.into_iter().for_each(|_| auth.set("users", true));
        self.write(auth, ["allow_anonymous", "allow_empty_client_id", "password_file", "acl_file"])
    }

    pub fn write_own(self, listener: &mut Keys) -> Result<(), Error> {
        self.plugin.into_iter().for_each(|_| listener.set("auth.users", true));
        self.write(
            listener,
            [
                "auth.allow_anonymous",
                "auth.allow_empty_client_id",
                "auth.password_file",
                "auth.acl_file",
            ],
        )
    }

    /// Without passwords, Mosquitto gives a client the ACL of the name that it states, and not that
    /// of anonymous clients. KeelMQ would treat it as anonymous, which may be more.
    pub fn refuse_unchecked_names(self, listener: &mut Keys, notes: &mut Notes) {
        if let (Some(acl_file), Some(true), false) =
            (self.acl_file, self.allows_anonymous, self.checks_names(listener))
        {
            listener.set("auth.password_file", NO_USERS);
            let how = format!(
                "an ACL believes no name without a password, so a listener with no password_file \
                 gets {NO_USERS} as one, and refuses clients that give a name; name a real file \
                 there, or delete that line to treat them as anonymous"
            );
            notes.differs(acl_file, &how);
        }
    }

    pub fn admits_nobody(self, listener: &Keys) -> bool {
        self.allows_anonymous != Some(true) && !self.checks_names(listener)
    }

    fn checks_names(self, listener: &Keys) -> bool {
        self.password_file.or(self.plugin).is_some() || listener.get("tls.user_from").is_some()
    }

    fn write(self, keys: &mut Keys, names: [&'static str; 4]) -> Result<(), Error> {
        let [anonymous, empty_id, password_file, acl_file] = names;
        for (key, flag) in [(anonymous, self.allows_anonymous), (empty_id, self.allows_empty_id)] {
            flag.into_iter().for_each(|is_allowed| keys.set(key, is_allowed));
        }
        for (key, line) in [(password_file, self.password_file), (acl_file, self.acl_file)] {
            if let Some(line) = line {
                keys.set(key, line.path()?);
            }
        }
        Ok(())
    }
}
