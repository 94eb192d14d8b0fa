//! Makes a login into a principal: in its tenant, with its stored user's roles, and not banned.

use std::net::IpAddr;

use keelmq_protocol::{Namespace, Reason, TENANT_PREFIX, Violation};
use keelmq_storage::directory::{Catalog, Lookup, User};

use crate::access::standing::{self, OUTDATED};
use crate::link::SESSION_PREFIX;
use crate::login::Admission;

const BRIDGE_ID: Violation = Violation::new(
    Reason::ClientIdentifierNotValid,
    "client ids that start with $bridge/ are those of the broker's own bridges",
);

const TENANT_ID: Violation = Violation::new(
    Reason::ClientIdentifierNotValid,
    "client ids that start with $tenant/ are those of tenants' clients, as others see them",
);

const LONG_ID: Violation = Violation::new(
    Reason::ClientIdentifierNotValid,
    "the client id and its tenant's name exceed 65,535 bytes",
);

/// `lookup` is what the directory has said of the name that the client gave. The catalog has what has
/// changed since. The caller adds the client to its worker in the same turn, so it hears of all later
/// changes.
pub(super) fn admit(
    Admission { principal, login, .. }: &mut Admission,
    address: IpAddr,
    lookup: Option<&Lookup>,
    catalog: &Catalog,
) -> Result<(), Violation> {
    check_not_reserved(&principal.client_id)?;
    let evidence = login.evidence();
    let stored = match lookup.zip(principal.identity.user.as_deref()) {
        Some((lookup, user)) if evidence.stored.is_some() => {
            let standing = match catalog.change_since(user, lookup.as_of) {
                Some(change) => change.standing.clone(),
                None if catalog.remembers_since(lookup.as_of) => {
                    lookup.user.as_ref().map(User::standing)
                }
                None => return Err(OUTDATED),
            };
            Some((standing, lookup.as_of.max(catalog.version())))
        }
        _ => None,
    };
    let tenant = match &stored {
        Some((Some(standing), _)) => standing::tenant_of(standing, evidence.tenant)?,
        _ => evidence.tenant,
    };
    if let Some(tenant) = tenant {
        principal.client_id = Namespace::new(tenant)?.qualify(&principal.client_id).into();
        u16::try_from(principal.client_id.len()).or(Err(LONG_ID))?;
    }
    standing::check_bans(catalog, principal, address, &evidence)?;
    let Some((standing, as_of)) = stored else { return Ok(()) };
    standing::apply_standing(principal, &evidence, (standing.as_ref(), as_of)).map_err(|it| it.why)
}

pub(super) fn check_not_reserved(client_id: &str) -> Result<(), Violation> {
    match client_id {
        _ if client_id.starts_with(SESSION_PREFIX) => Err(BRIDGE_ID),
        _ if client_id.starts_with(TENANT_PREFIX) => Err(TENANT_ID),
        _ => Ok(()),
    }
}
