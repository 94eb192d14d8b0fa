//! Who may connect, and what they may do.

mod acl;
mod answer;
mod decoy;
mod decoy_secret;
mod fingerprint;
mod hash;
mod http;
mod jwt;
mod keys;
mod lines;
mod login;
mod password_file;
mod passwords;
mod rights;
mod rule;
mod scram;

use std::path::PathBuf;
use std::sync::{Arc, OnceLock, PoisonError, RwLock};

use foldhash::HashMap;
use keelmq_protocol::{Reason, Violation};
use keelmq_storage::identity::{Identity, Principal, Scope};

use self::acl::Acl;
use self::decoy::Decoys;
use self::http::Endpoint;
use self::jwt::Tokens;
pub use self::login::{Admission, FOREIGN_PAGE, Login, NO_SUCH_METHOD, Proof};
pub use self::password_file::{PasswordFile, PasswordScheme};
use self::passwords::Passwords;
pub use self::rights::{Rights, is_reserved};
use self::rights::{Rules, Source, claims_allow};
pub use self::rule::Access;
use self::rule::Names;
pub use self::scram::{Challenge, SCRAM};
use crate::config::{Listener, Method, Tls};
use crate::error::Cause;
use crate::rate::Attempts;
use crate::transport::{Certificate, ClientVerifier};
use crate::{Config, Error};

const WRONG_PASSWORD: Violation =
    Violation::new(Reason::BadUserNameOrPassword, "the user name or the password is wrong");

/// All that the config and its files say about access. A reload replaces it whole.
pub struct Gate {
    pub config: Arc<Config>,
    /// `None` if they are not limited.
    pub attempts: Option<Arc<Attempts>>,
    password_files: HashMap<PathBuf, Passwords>,
    /// Made when it is first needed, and then kept across reloads.
    decoys: Arc<OnceLock<Decoys>>,
    /// For each listener with `client_ca`. These are also replaced when their files change.
    verifiers: RwLock<Vec<Arc<ClientVerifier>>>,
    tokens: Option<Tokens>,
    endpoint: Option<Endpoint>,
    acl: Option<Acl>,
    listener_acls: Vec<ListenerAcl>,
}

struct ListenerAcl {
    path: PathBuf,
    /// How a stored identity names it.
    scope: Arc<Scope>,
    acl: Acl,
}

impl Gate {
    /// Reads the files that a valid `config` names, and changes nothing.
    pub fn load(config: Arc<Config>, previous: Option<&Self>) -> Result<Self, Error> {
        let (auth, mut password_files) = (&config.auth, HashMap::default());
        let of_listeners = config.listeners.iter().map(|listener| &listener.auth);
        let paths = of_listeners.clone().flat_map(|auth| &auth.password_file);
        for path in auth.password_file.iter().chain(paths) {
            let previous = previous.and_then(|gate| gate.password_files.get(path));
            let parse = |bytes: &[u8]| Passwords::parse(bytes, previous);
            password_files.insert(path.clone(), lines::load("auth.password_file", path, parse)?);
        }
        let mut verifiers = Vec::new();
        for (index, listener) in config.listeners.iter().enumerate() {
            if let Some(tls @ Tls { client_ca: Some(_), .. }) = &listener.tls {
                let verifier = ClientVerifier::load(tls);
                verifiers.push(
                    verifier.map_err(|cause| Error::new(Cause::Tls { index, cause }))?.into(),
                );
            }
        }
        let load_acl = |path: &PathBuf| lines::load("auth.acl_file", path, Acl::parse);
        let listener_acls = of_listeners.flat_map(|auth| &auth.acl_file).map(|path| {
            let name = std::path::absolute(path).unwrap_or_else(|_| path.clone());
            let scope = Arc::new(Scope::AclFile(name.to_string_lossy().into()));
            Ok(ListenerAcl { path: path.clone(), scope, acl: load_acl(path)? })
        });
        Ok(Self {
            attempts: config.limits.max_connection_rate.map(|rate| Attempts::new(rate).into()),
            password_files,
            decoys: previous.map(|gate| gate.decoys.clone()).unwrap_or_default(),
            verifiers: verifiers.into(),
            tokens: auth.jwt.as_ref().map(Tokens::load).transpose()?,
            endpoint: auth.http.as_ref().map(Endpoint::load).transpose()?,
            acl: auth.acl_file.as_ref().map(load_acl).transpose()?,
            listener_acls: listener_acls.collect::<Result<_, Error>>()?,
            config,
        })
    }

    /// Spares the first login this work. It may write to the data folder, which must be open.
    pub fn prepare_decoys(&self) {
        if !self.password_files.is_empty() {
            self.decoys();
        }
    }

    /// Takes up what a listener has read from its `client_ca` and `crl`.
    pub fn renew(&self, new: Arc<ClientVerifier>) {
        for known in self.verifiers.write().unwrap_or_else(PoisonError::into_inner).iter_mut() {
            if known.settings == new.settings && new.is_newer_than(known) {
                *known = new.clone();
            }
        }
    }

    /// Whether any client can have a user name.
    pub fn has_users(&self) -> bool {
        let has_users = |it: &Listener| self.config.has_login(it) || it.demands_certificate();
        self.config.listeners.iter().any(has_users)
    }

    /// Whether any client can lack the right to a topic.
    pub fn restricts_topics(&self) -> bool {
        self.acl.is_some() || !self.listener_acls.is_empty() || self.tokens.is_some()
    }

    /// `None` if it may use every topic.
    pub fn rights(&self, principal: &Principal) -> Option<Box<Rights>> {
        let Identity { user, scope } = &principal.identity;
        if let Some(scope) = scope.as_ref().filter(|it| matches!(***it, Scope::Topics { .. })) {
            return Some(Rights::new(Source::Claims(scope.clone())));
        }
        let acl = self.acl_of(scope.as_deref())?;
        let (own, patterns) = (acl.block(user.as_deref()).clone(), acl.patterns.clone());
        Some(Rights::new(Source::Acl { own, patterns, principal: principal.clone() }))
    }

    /// Judges a session by its stored identity, as [`Self::rights`] would.
    pub fn allows(
        &self,
        client_id: &str,
        identity: &Identity,
        access: Access,
        topic: &str,
    ) -> bool {
        let (user, scope) = (identity.user.as_deref(), identity.scope.as_deref());
        if let Some(scope @ Scope::Topics { .. }) = scope {
            return claims_allow(scope, access, topic);
        }
        self.acl_of(scope).is_none_or(|acl| {
            let names = Names { client_id, user };
            Rules { own: acl.block(user), patterns: &acl.patterns, names }.allow(access, topic)
        })
    }

    /// A stored session may name a file that is no longer in use. Nothing is kept from its queue
    /// then, and the ACL of its next connection decides what is delivered.
    fn acl_of(&self, scope: Option<&Scope>) -> Option<&Acl> {
        let Some(scope) = scope else { return self.acl.as_ref() };
        self.listener_acls.iter().find(|it| *it.scope == *scope).map(|it| &it.acl)
    }

    fn scope(&self, listener: &Listener) -> Option<&Arc<Scope>> {
        let path = listener.auth.acl_file.as_ref()?;
        self.listener_acls.iter().find(|it| it.path == *path).map(|it| &it.scope)
    }

    /// `None` unless the listener offers `method`.
    fn passwords(&self, listener: &Listener, method: Method) -> Option<&Passwords> {
        let path = self.config.password_file(listener)?;
        self.password_files.get(path).filter(|_| self.config.offers(listener, method))
    }

    fn decoys(&self) -> &Decoys {
        self.decoys.get_or_init(|| Decoys::new(&decoy_secret::load(&self.config)))
    }

    fn review_certificate(
        &self,
        listener: &Listener,
        certificate: &Certificate,
    ) -> Result<(), &'static str> {
        let verifiers = self.verifiers.read().unwrap_or_else(PoisonError::into_inner);
        let verifier = verifiers.iter().find(|it| Some(&it.settings) == listener.tls.as_ref());
        verifier.map_or(Ok(()), |it| it.review(certificate))
    }

    /// What this config says of the listener that a client came through.
    fn current<'a>(&'a self, listener: &'a Listener) -> Result<&'a Listener, Violation> {
        let mut same_bind = self.config.listeners.iter().filter(|it| it.bind == listener.bind);
        // Several listeners may ask for port 0 of one address.
        if same_bind.clone().any(|it| it == listener) {
            return Ok(listener);
        }
        let only = same_bind.next().filter(|_| same_bind.next().is_none());
        only.ok_or(Violation::new(Reason::ServerShuttingDown, "the listener has been removed"))
    }
}
