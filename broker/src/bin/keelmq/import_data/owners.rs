//! Decides whom an imported session belongs to.
//!
//! Only its owner may resume a session. So the owner must be who the client will be when it comes
//! back, and that depends on the listener: without a login there, it is anonymous whatever it says.

use std::sync::Arc;

use keelmq::Config;
use keelmq::config::Listener;
use keelmq_storage::identity::{Identity, Scope};

use super::record::Login;
use super::users::Users;

pub struct Owners {
    listeners: Vec<ListenerLogin>,
    users: Users,
    unclaimed: Identity,
}

struct ListenerLogin {
    port: Option<u16>,
    tenant: Option<String>,
    checks_names: bool,
    takes_stored_users: bool,
    allows_anonymous: bool,
    scope: Option<Arc<Scope>>,
}

impl Owners {
    pub fn new(config: &Config, users: Users) -> Self {
        let login = |listener: &Listener| ListenerLogin {
            port: listener.bind.port(),
            tenant: listener.tenant.clone(),
            checks_names: config.checks_user_names(listener),
            takes_stored_users: match &listener.tls {
                Some(tls) if tls.user_from.is_some() => tls.stored_users,
                _ => listener.auth.users.unwrap_or(config.auth.users),
            },
            allows_anonymous: config.allows_anonymous(listener),
            scope: listener.auth.acl_file.as_deref().map(Scope::acl_file).map(Arc::new),
        };
        let unclaimed = Identity { user: None, scope: Some(Arc::new(Scope::Unclaimed)) };
        Self { listeners: config.listeners.iter().map(login).collect(), users, unclaimed }
    }

    /// The session is unclaimed unless all listeners that its client may use agree on who that is.
    pub fn identify(&self, login: Option<Login<'_>>, tenant: Option<&str>) -> Identity {
        let port = login.map(|login| login.port).filter(|port| *port != 0);
        let is_its = |it: &ListenerLogin| port.is_some() && port == it.port;
        let listeners = self.listeners.iter().filter(|it| it.tenant.as_deref() == tenant);
        let is_known = listeners.clone().any(is_its);
        let mut identities = listeners.filter(|it| !is_known || is_its(it)).map(|it| {
            let user = if it.checks_names { login?.user.map(Arc::from) } else { None };
            // When it restarts, Mosquitto up to 2.0.15 gives an anonymous session the name of another.
            let is_doubtful = user.is_some() && port.is_none() && it.allows_anonymous;
            let stored = user.as_deref().filter(|_| it.takes_stored_users);
            let scope = stored.and_then(|user| self.users.scope(user)).or(it.scope.clone());
            (!is_doubtful).then_some(Identity { user, scope })
        });
        let first = identities.next().flatten();
        let agreed = first.filter(|first| identities.all(|other| other.as_ref() == Some(first)));
        agreed.unwrap_or_else(|| self.unclaimed.clone())
    }
}
