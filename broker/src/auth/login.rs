//! Who a client has turned out to be, and whether that still holds after a reload.

use std::sync::Arc;
use std::time::Duration;

use keelmq_protocol::{Reason, Violation};
use keelmq_storage::identity::{Identity, Principal, Scope};

use super::fingerprint::Fingerprint;
use super::jwt::Token;
use super::passwords::Account;
use super::rule::Rule;
use super::{Challenge, Gate, WRONG_PASSWORD};
use crate::config::{Credentials, Listener, Method, Verdict};
use crate::transport::Certificate;

pub const NO_SUCH_METHOD: Violation = Violation::new(
    Reason::BadAuthenticationMethod,
    "this listener does not offer that authentication method",
);

pub const FOREIGN_PAGE: Violation =
    refusal("a web page needs a password or a token, unless the listener's origins name its site");

const NOT_ANONYMOUS: Violation =
    refusal("this listener needs a login (auth.allow_anonymous is false)");

pub struct Login {
    /// A user name that nothing has verified is not kept.
    pub principal: Principal,
    pub proof: Proof,
    pub listener: Arc<Listener>,
    certificate: Option<Box<Certificate>>,
    /// The site of a web page that is neither on loopback nor on the listener's own host.
    foreign_origin: Option<Box<str>>,
}

pub enum Proof {
    Anonymous,
    Password(Arc<Account>),
    Scram(Arc<Account>),
    /// With the key that has signed it.
    Token(Arc<Fingerprint>),
    Http,
    /// A name in the certificate that TLS has verified.
    Certificate,
    /// The embedding program vouches for it.
    Program,
    /// It is the admin API, which no ACL restricts.
    Operator,
    /// It is one of this broker's own bridges.
    Bridge,
}

/// The outcome of a check.
pub struct Admission {
    identity: Identity,
    proof: Proof,
    /// How long the connection may last.
    pub lifetime: Option<Duration>,
}

impl Gate {
    /// Checks what a CONNECT presents. The first method that knows the client decides.
    pub async fn authenticate(
        &self,
        listener: &Listener,
        credentials: Credentials,
    ) -> Result<Admission, Violation> {
        let listener = self.current(listener)?;
        if let Some(authenticator) = &self.config.auth.authenticator {
            let verdict = authenticator.ask(credentials.clone());
            match tokio::time::timeout(self.config.limits.connect_timeout, verdict).await {
                Ok(Verdict::Accept { user }) => {
                    return Ok(Admission::of(user.into(), Proof::Program));
                }
                Ok(Verdict::Refuse) => return Err(WRONG_PASSWORD),
                Ok(Verdict::Pass) => {}
                Err(_) => {
                    let detail = "the login was not checked within limits.connect_timeout";
                    return Err(Violation::new(Reason::ServerUnavailable, detail));
                }
            }
        }
        let offers = |method| self.config.offers(listener, method);
        if let Some(tokens) = self.tokens.as_ref().filter(|_| offers(Method::Jwt))
            && let Some(token) = credentials.password.as_ref().and_then(|it| tokens.verify(it))
        {
            let Token { identity, signed_by, lifetime } = token?;
            let proof = Proof::Token(signed_by);
            return Ok(Admission { identity, proof, lifetime: Some(lifetime) });
        }
        let checks_names = self.config.has_method(listener);
        match credentials.username.as_deref().filter(|user| checks_names && !user.is_empty()) {
            Some(user) => self.check_password(listener, user, &credentials).await,
            None => {
                let (identity, proof) = (Identity::default(), Proof::Anonymous);
                Ok(Admission { identity, proof, lifetime: None })
            }
        }
    }

    /// Answers the first message of a SCRAM exchange.
    pub fn challenge(
        &self,
        listener: &Listener,
        message: &[u8],
    ) -> Result<(Challenge, String), Violation> {
        let passwords = self.passwords(self.current(listener)?, Method::Scram);
        Challenge::begin(passwords.ok_or(NO_SUCH_METHOD)?, self.decoys(), message)
    }

    /// Lets a client in, unless this gate, which may be newer than the check, has objections.
    pub fn admit(
        &self,
        client_id: Arc<str>,
        listener: Arc<Listener>,
        (certificate, foreign_origin): (Option<Box<Certificate>>, Option<Box<str>>),
        Admission { mut identity, proof, .. }: Admission,
    ) -> Result<Login, Violation> {
        identity.scope = identity.scope.or(self.scope(self.current(&listener)?).cloned());
        let login = Login {
            principal: Principal { client_id, identity },
            proof,
            listener,
            certificate,
            foreign_origin,
        };
        self.review(&login).map(|()| login)
    }

    /// Whether a client may stay, and if not, what to tell it.
    pub fn review(&self, login: &Login) -> Result<(), Violation> {
        if let Proof::Bridge = login.proof {
            return Ok(());
        }
        let (listener, scope) = (self.current(&login.listener)?, &login.principal.identity.scope);
        if listener.demands_certificate() && !login.listener.demands_certificate() {
            return Err(refusal("this listener needs a client certificate now"));
        }
        if let Some(certificate) = &login.certificate {
            self.review_certificate(listener, certificate).map_err(refusal)?;
        }
        let names = |it: &Listener| (it.user_from(), it.client_id_from());
        if names(listener) != names(&login.listener) {
            let detail = "the listener takes other names from a certificate now; connect again";
            return Err(Violation::new(Reason::ServerBusy, detail));
        }
        let withdrawn = refusal("this listener no longer takes that way of logging in");
        let check_account = |account: &Account, method| match self
            .passwords(listener, method)
            .ok_or(withdrawn)?
            .get(&account.user)
        {
            None => Err(refusal("the user has been deleted")),
            Some(now) if now.hash != account.hash => Err(refusal("the password has changed")),
            Some(_) => Ok(()),
        };
        match &login.proof {
            Proof::Anonymous if !self.config.allows_anonymous(listener) => Err(NOT_ANONYMOUS),
            Proof::Password(account) => check_account(account, Method::Password),
            Proof::Scram(account) => check_account(account, Method::Scram),
            Proof::Token(_) if !self.config.offers(listener, Method::Jwt) => Err(withdrawn),
            Proof::Token(key) if !self.tokens.as_ref().is_some_and(|it| it.trusts(key)) => {
                Err(refusal("the token's key, audience or issuer is no longer trusted"))
            }
            Proof::Http if !self.config.offers(listener, Method::Http) => Err(withdrawn),
            _ => Ok(()),
        }?;
        // The stored identity names the file, and only a CONNECT can change that.
        let has_claims = matches!(scope.as_deref(), Some(Scope::Topics { .. }));
        if !has_claims && scope.as_ref() != self.scope(listener) {
            let detail = "the listener has another ACL file now; connect again";
            return Err(Violation::new(Reason::ServerBusy, detail));
        }
        self.review_origin(login, listener).and_then(|()| self.review_name(login))
    }

    /// A page from another site must not get in only by running in the right person's browser.
    fn review_origin(&self, login: &Login, listener: &Listener) -> Result<(), Violation> {
        let Some(origin) = &login.foreign_origin else { return Ok(()) };
        let may_be_borrowed = match login.proof {
            Proof::Anonymous => !self.config.is_open_to_anyone(listener),
            Proof::Certificate => true,
            _ => false,
        };
        let is_listed = listener.origins.iter().any(|it| it.eq_ignore_ascii_case(origin));
        if may_be_borrowed && !is_listed { Err(FOREIGN_PAGE) } else { Ok(()) }
    }

    /// A web service or a token's issuer may let people choose their names. With `pattern home/%u/#`,
    /// the user `ann/safe` would have a part of what is ann's.
    fn review_name(&self, login: &Login) -> Result<(), Violation> {
        let Identity { user, scope } = &login.principal.identity;
        if matches!(login.proof, Proof::Http | Proof::Token(_))
            && user.as_ref().is_some_and(|user| user.contains('/'))
            && let Some(acl) = self.acl_of(scope.as_deref())
            && acl.patterns.iter().any(Rule::grants_by_user)
        {
            return Err(refusal(
                "the user name has a /, so it cannot stand for %u in auth.acl_file",
            ));
        }
        Ok(())
    }

    async fn check_password(
        &self,
        listener: &Listener,
        user: &str,
        credentials: &Credentials,
    ) -> Result<Admission, Violation> {
        let (passwords, password) =
            (self.passwords(listener, Method::Password), &credentials.password);
        if let Some(account) = passwords.and_then(|passwords| passwords.get(user)) {
            let is_right = account.accepts(password.as_ref().ok_or(WRONG_PASSWORD)?).await;
            let admission = Admission::of(account.user.clone(), Proof::Password(account.clone()));
            return is_right.then_some(admission).ok_or(WRONG_PASSWORD);
        }
        if let Some(endpoint) = &self.endpoint
            && self.config.offers(listener, Method::Http)
        {
            return endpoint
                .check(credentials)
                .await
                .map(|()| Admission::of(user.into(), Proof::Http));
        }
        if let Some((passwords, password)) = passwords.zip(password.as_ref()) {
            passwords.feign_check(self.decoys(), user, password).await;
        }
        Err(WRONG_PASSWORD)
    }
}

impl Login {
    /// It must not be reviewed.
    pub fn operator() -> Self {
        let principal = Principal { client_id: "".into(), identity: Identity::default() };
        Self::without_listener(principal, Proof::Operator)
    }

    pub fn of_bridge(principal: Principal) -> Self {
        Self::without_listener(principal, Proof::Bridge)
    }

    fn without_listener(principal: Principal, proof: Proof) -> Self {
        let listener = Listener::new(([0, 0, 0, 0], 0).into()).into();
        Self { principal, proof, listener, certificate: None, foreign_origin: None }
    }

    pub fn is_operator(&self) -> bool {
        matches!(self.proof, Proof::Operator)
    }
}

impl Admission {
    pub fn of(user: Arc<str>, proof: Proof) -> Self {
        Self { identity: Identity { user: Some(user), scope: None }, proof, lifetime: None }
    }
}

const fn refusal(detail: &'static str) -> Violation {
    Violation::new(Reason::NotAuthorized, detail)
}
