//! All that one config and its files say about access.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock, PoisonError, RwLock};

use foldhash::HashMap;
use keelmq_protocol::{Access, Reason, Violation};
use keelmq_session::access::{AccessControl, TopicRules};
use keelmq_storage::identity::{Identity, Principal, Scope};

use super::acl::Acl;
use super::decoy::Decoys;
use super::http::LoginService;
use super::jwt::Tokens;
use super::passwords::Passwords;
use super::rights::{AclRules, ClaimedTopics, Rules, claims_allow, has_claims};
use super::rule::{Names, Rule};
use super::{decoy_secret, lines};
use crate::config::{Config, Listener, Method, Tls};
use crate::error::Error;
use crate::transport::{Certificate, ClientVerifier};

/// A reload replaces it whole.
pub struct AuthPolicy {
    pub config: Arc<Config>,
    password_files: HashMap<PathBuf, Passwords>,
    /// Made when it is first needed, and then kept across reloads.
    decoys: Arc<OnceLock<Decoys>>,
    /// For each listener with `client_ca`. These are also replaced when their files change.
    verifiers: RwLock<Vec<Arc<ClientVerifier>>>,
    pub(super) tokens: Option<Tokens>,
    pub(super) login_service: Option<Arc<LoginService>>,
    acl: Option<Acl>,
    listener_acls: Vec<ListenerAcl>,
}

struct ListenerAcl {
    path: PathBuf,
    /// How a stored identity names it.
    scope: Arc<Scope>,
    acl: Acl,
}

impl AuthPolicy {
    /// Reads the files that a valid `config` names, and changes nothing.
    pub fn load(config: Arc<Config>, previous: Option<&Self>) -> Result<Self, Error> {
        let (auth, mut password_files) = (&config.auth, HashMap::default());
        let of_listeners = config.listeners.iter().map(|listener| &listener.auth);
        let paths = of_listeners.clone().flat_map(|auth| &auth.password_file);
        for path in auth.password_file.iter().chain(paths) {
            let previous = previous.and_then(|old| old.password_files.get(path));
            let parse = |bytes: &[u8]| Passwords::parse(bytes, previous);
            password_files.insert(path.clone(), lines::load("auth.password_file", path, parse)?);
        }
        let mut verifiers = Vec::new();
        for (index, listener) in config.listeners.iter().enumerate() {
            if let Some(tls @ Tls { client_ca: Some(_), .. }) = &listener.tls {
                let verifier = ClientVerifier::load(tls);
                verifiers.push(verifier.map_err(|cause| Error::tls(index, cause))?.into());
            }
        }
        let load_acl = |path: &PathBuf| lines::load("auth.acl_file", path, Acl::parse);
        let listener_acls = of_listeners.flat_map(|auth| &auth.acl_file).map(|path| {
            let scope = Arc::new(Scope::acl_file(path));
            Ok(ListenerAcl { path: path.clone(), scope, acl: load_acl(path)? })
        });
        Ok(Self {
            password_files,
            decoys: previous.map(|old| old.decoys.clone()).unwrap_or_default(),
            verifiers: verifiers.into(),
            tokens: (auth.jwt.as_ref().map(|jwt| Tokens::load(jwt, config.has_stored_users())))
                .transpose()?,
            login_service: auth.http.as_ref().map(LoginService::load).transpose()?.map(Arc::new),
            acl: auth.acl_file.as_ref().map(load_acl).transpose()?,
            listener_acls: listener_acls.collect::<Result<_, Error>>()?,
            config,
        })
    }

    /// Makes the decoys now, so that the first login does not wait for them. This may write to the
    /// data folder, which must be open.
    pub fn prepare_decoys(&self) {
        if !self.password_files.is_empty() || self.config.has_stored_users() {
            self.decoys();
        }
    }

    /// Replaces a listener's verifier, after its `client_ca` or `crl` has changed on disk.
    pub fn renew(&self, new: Arc<ClientVerifier>) {
        for known in self.verifiers.write().unwrap_or_else(PoisonError::into_inner).iter_mut() {
            if known.settings == new.settings && new.is_newer_than(known) {
                *known = new.clone();
            }
        }
    }

    /// A stored session may name an ACL file that is no longer in use, or be unclaimed. Its queue
    /// then takes every message, and the ACL of its next connection decides which are delivered.
    pub(super) fn acl_of(&self, scope: Option<&Scope>) -> Option<&Acl> {
        let Some(scope) = scope else { return self.acl.as_ref() };
        self.listener_acls.iter().find(|it| *it.scope == *scope).map(|it| &it.acl)
    }

    pub(super) fn scope(&self, listener: &Listener) -> Option<&Arc<Scope>> {
        let path = listener.auth.acl_file.as_ref()?;
        self.listener_acls.iter().find(|it| it.path == *path).map(|it| &it.scope)
    }

    /// Whether the listener's password file has the user, who is then no stored one there.
    pub fn has_in_file(&self, listener: &Listener, user: &str) -> bool {
        let files = [Method::Password, Method::Scram].map(|it| self.passwords(listener, it));
        files.into_iter().flatten().any(|file| file.get(user).is_some())
    }

    /// Whether a password file goes before the stored user of this name on any listener.
    pub fn hides_stored_user(&self, user: &str) -> bool {
        let mut listeners = self.config.listeners.iter();
        listeners.any(|it| self.has_in_file(it, user) && self.config.takes_stored_users(it))
    }

    /// Whether a client can get in there with a name that no file and no directory has.
    pub fn takes_other_names(&self, listener: &Listener) -> bool {
        [Method::Jwt, Method::Http].into_iter().any(|method| self.config.offers(listener, method))
            || self.config.auth.authenticator.is_some()
            || (listener.user_from().is_some() && !listener.certifies_stored_users())
    }

    /// The lines of the listener's ACL file that apply to a client, in the order in which they decide.
    pub fn acl_lines(&self, listener: &Listener, names: Names<'_>) -> Option<Vec<Rule>> {
        let acl = self.acl_of(self.scope(listener).map(|it| &**it))?;
        let patterns = acl.patterns.iter().filter(|_| names.fit_patterns());
        Some(acl.block(names.user).iter().chain(patterns).cloned().collect())
    }

    /// `None` unless the listener offers `method`.
    pub(super) fn passwords(&self, listener: &Listener, method: Method) -> Option<&Passwords> {
        let path = self.config.password_file(listener)?;
        self.password_files.get(path).filter(|_| self.config.offers(listener, method))
    }

    pub(super) fn decoys(&self) -> &Decoys {
        self.decoys.get_or_init(|| Decoys::new(&decoy_secret::load(&self.config)))
    }

    pub(super) fn review_certificate(
        &self,
        listener: &Listener,
        certificate: &Certificate,
    ) -> Result<(), &'static str> {
        let verifiers = self.verifiers.read().unwrap_or_else(PoisonError::into_inner);
        let verifier = verifiers.iter().find(|it| Some(&it.settings) == listener.tls.as_ref());
        verifier.map_or(Ok(()), |it| it.review(certificate))
    }

    /// What this config says of the listener that a client came through.
    pub(super) fn current<'a>(&'a self, listener: &'a Listener) -> Result<&'a Listener, Violation> {
        let mut same_bind = self.config.listeners.iter().filter(|it| it.has_place_of(listener));
        // Several listeners may ask for port 0 of one address.
        if same_bind.clone().any(|it| it == listener) {
            return Ok(listener);
        }
        let only = same_bind.next().filter(|_| same_bind.next().is_none());
        only.ok_or(Violation::new(Reason::ServerShuttingDown, "the listener has been removed"))
    }
}

impl AccessControl for AuthPolicy {
    fn has_users(&self) -> bool {
        let has_users = |it: &Listener| self.config.has_login(it) || it.demands_certificate();
        self.config.listeners.iter().any(has_users)
    }

    fn restricts_topics(&self) -> bool {
        let has_claims = self.tokens.is_some() || self.login_service.is_some();
        self.acl.is_some()
            || !self.listener_acls.is_empty()
            || has_claims
            || self.config.has_stored_users()
    }

    fn rules(&self, principal: &Principal) -> Option<Box<dyn TopicRules>> {
        let Identity { user, scope } = &principal.identity;
        if let Some(scope) = scope.as_ref().filter(|it| has_claims(it)) {
            return Some(Box::new(ClaimedTopics(scope.clone())));
        }
        let acl = self.acl_of(scope.as_deref())?;
        let (own, patterns) = (acl.block(user.as_deref()).clone(), acl.patterns.clone());
        Some(Box::new(AclRules { own, patterns, principal: principal.clone() }))
    }

    fn allows(&self, client_id: &str, identity: &Identity, access: Access, topic: &str) -> bool {
        let (user, scope) = (identity.user.as_deref(), identity.scope.as_deref());
        if let Some(scope) = scope.filter(|it| has_claims(it)) {
            return claims_allow(scope, access, topic);
        }
        self.acl_of(scope).is_none_or(|acl| {
            let names = Names { client_id, user };
            Rules { own: acl.block(user), patterns: &acl.patterns, names }.allow(access, topic)
        })
    }
}
