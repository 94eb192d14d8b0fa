//! Brings a worker's open connections into line with a new config, or a change to the directory.

use foldhash::HashSet;
use keelmq_protocol::{Reason, Violation};
use keelmq_storage::directory::{Name, UserChange};
use keelmq_storage::identity::Scope;

use super::{Client, Kind, Worker};
use crate::access::standing::{self, Dismissal, OUTDATED};
use crate::access::{AccessControl, Review, Rights};

impl Worker {
    /// Closes the clients whose login no longer holds, and gives the others their current rights.
    pub fn review_logins(&mut self) {
        for client in self.clients.iter_mut() {
            let review = match &client.kind {
                Kind::Remote { login, .. } => login.review(),
                Kind::Bridge => Ok(()),
                Kind::Internal => continue,
            };
            match review {
                Ok(()) => client.outbound.rights = Rights::of(&client.principal, &*self.access),
                Err(why) => client.close(why),
            }
        }
    }

    #[cold]
    pub(super) fn on_review(&mut self, review: &Review) {
        for (user, change) in &review.users {
            for id in self.clients.of_user(user) {
                apply_change(self.clients.own(id), change, &*self.access);
            }
        }
        for tenant in &review.tenants {
            self.tenant_caps.review(tenant.clone(), &self.shared.catalog.read());
        }
        if review.is_general {
            self.review_all(review.has_gap);
        } else if !review.roles.is_empty() {
            self.review_holders(&review.roles);
        }
    }

    fn review_holders(&mut self, changed: &HashSet<Name>) {
        for client in self.clients.iter_mut() {
            if let Some(Scope::Roles { roles, .. }) = client.principal.identity.scope.as_deref()
                && roles.iter().any(|role| changed.contains(role))
            {
                client.outbound.rights = Rights::of(&client.principal, &*self.access);
            }
        }
    }

    fn review_all(&mut self, has_gap: bool) {
        for client in self.clients.iter_mut() {
            let Kind::Remote { peer, login } = &client.kind else { continue };
            let catalog = self.shared.catalog.read();
            let as_of = standing::stored_user(&client.principal).map(|(_, as_of)| as_of);
            let is_outdated = has_gap && as_of.is_some_and(|it| !catalog.remembers_since(it));
            let bans =
                standing::check_bans(&catalog, &client.principal, peer.ip(), &login.evidence());
            drop(catalog);
            match bans {
                // DISCONNECT has no code for a ban.
                Err(ban) => {
                    let why = Violation::new(Reason::NotAuthorized, ban.detail);
                    client.dismiss(Dismissal { why, drops_will: true });
                }
                Ok(()) if is_outdated => {
                    client.dismiss(Dismissal { why: OUTDATED, drops_will: false })
                }
                Ok(()) if as_of.is_some() => {
                    client.outbound.rights = Rights::of(&client.principal, &*self.access);
                }
                Ok(()) => {}
            }
        }
    }
}

fn apply_change(client: &mut Client, change: &UserChange, access: &dyn AccessControl) {
    let Kind::Remote { login, .. } = &client.kind else { return };
    // It may have logged in while the mail was on its way.
    if standing::stored_user(&client.principal).is_none_or(|(_, as_of)| as_of >= change.version) {
        return;
    }
    let latest = (change.standing.as_ref(), change.version);
    match standing::apply_standing(&mut client.principal, &login.evidence(), latest) {
        Ok(()) => client.outbound.rights = Rights::of(&client.principal, access),
        Err(dismissal) => client.dismiss(dismissal),
    }
}
