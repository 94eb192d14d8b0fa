//! Gives a connection the checks of the current [`AuthPolicy`].

use std::cell::RefCell;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::future::LocalBoxFuture;
use keelmq_protocol::{Connect, Reason, Violation};
use keelmq_session::end::End;
use keelmq_session::login::{self, Admission, SCRAM, ScramServer, Verifier};
use keelmq_storage::identity::Principal;

use super::client_id;
use super::login::{Authenticated, Login, Proof};
use super::passwords::Account;
use super::policy::AuthPolicy;
use super::refusal::{FOREIGN_PAGE, WRONG_PASSWORD, not_authorized};
use super::scram::{self, Challenge};
use crate::config::{CertificateName, Credentials, Listener};
use crate::transport::{Certificate, ClientStream};

/// The policy of one worker. It changes in the same step as the worker's access rules, so that no
/// client is let in under one policy and gets its rights from another.
#[derive(Clone)]
pub struct CurrentPolicy(Rc<RefCell<Arc<AuthPolicy>>>);

/// Checks the login of one new connection.
pub struct ConnectVerifier {
    policy: CurrentPolicy,
    listener: Arc<Listener>,
    peer: SocketAddr,
    certificate: Option<Box<Certificate>>,
    foreign_origin: Option<Box<str>>,
    claimed_user: Option<Box<str>>,
    scram: ScramExchange,
    password_check: Option<LocalBoxFuture<'static, Result<Authenticated, Violation>>>,
    authenticated: Option<Authenticated>,
}

/// What a connection keeps of its login.
struct ActiveLogin {
    policy: CurrentPolicy,
    login: Login,
    scram: ScramExchange,
}

/// Holds a challenge from the server's first message until the client's final one.
#[derive(Default)]
struct ScramExchange(Option<Box<Challenge>>);

impl CurrentPolicy {
    pub fn new(policy: Arc<AuthPolicy>) -> Self {
        Self(Rc::new(policy.into()))
    }

    pub fn get(&self) -> Arc<AuthPolicy> {
        self.0.borrow().clone()
    }

    pub fn set(&self, policy: Arc<AuthPolicy>) {
        self.0.replace(policy);
    }
}

impl ConnectVerifier {
    /// Takes the certificate and the origin out of `client`.
    pub fn new(policy: CurrentPolicy, listener: Arc<Listener>, client: &mut ClientStream) -> Self {
        Self {
            policy,
            listener,
            peer: client.peer,
            certificate: client.certificate.take(),
            foreign_origin: client.foreign_origin.take(),
            claimed_user: None,
            scram: ScramExchange::default(),
            password_check: None,
            authenticated: None,
        }
    }

    /// The name in the client's certificate that the listener asks for, if it asks for one.
    fn certified(&self, which: Option<CertificateName>) -> Result<Option<&str>, Violation> {
        let Some(which) = which else { return Ok(None) };
        let name = self.certificate.as_ref().and_then(|certificate| certificate.name(which));
        name.map(Some).ok_or(not_authorized(which.absence()))
    }

    /// How long until the token or the certificate expires, and what to tell the client then.
    fn lifetime(&self, of_token: Option<Duration>) -> Option<(Duration, Violation)> {
        let token = of_token.map(|time| (time, "the token has expired"));
        let certificate = self.certificate.as_deref().and_then(Certificate::lifetime);
        let certificate = certificate.map(|time| (time, Certificate::EXPIRED));
        let (time, detail) = token.into_iter().chain(certificate).min()?;
        Some((time, Violation::new(Reason::MaximumConnectTime, detail)))
    }
}

impl Verifier for ConnectVerifier {
    fn client_id<'a>(&'a mut self, connect: &Connect<'a>) -> Result<&'a str, End> {
        self.claimed_user = match (self.certified(self.listener.user_from())?, connect.auth_method)
        {
            (None, Some(SCRAM)) => connect.auth_data.and_then(scram::claimed_user).map(Box::from),
            (certified, _) => certified.or(connect.username).map(Box::from),
        };
        let id = self.certified(self.listener.client_id_from())?.unwrap_or(connect.client_id);
        let policy = self.policy.get();
        client_id::check(&policy.config.auth, policy.current(&self.listener)?, id)?;
        Ok(id)
    }

    fn claimed_user(&self) -> Option<&str> {
        self.claimed_user.as_deref()
    }

    fn check_certificate(&mut self) -> Result<bool, Violation> {
        let user = self.certified(self.listener.user_from())?;
        self.authenticated = user.map(|user| Authenticated::of(user.into(), Proof::Certificate));
        Ok(self.authenticated.is_some())
    }

    fn begin_password_check(&mut self, client_id: &str, connect: &Connect<'_>) {
        let credentials = Credentials {
            client_id: client_id.into(),
            username: connect.username.map(Into::into),
            password: connect.password.map(Into::into),
            peer: self.peer,
            listener: self.listener.address(),
        };
        let (policy, listener) = (self.policy.get(), self.listener.clone());
        let check = async move { policy.authenticate(&listener, credentials).await };
        self.password_check = Some(Box::pin(check));
    }

    fn poll_password_check(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Violation>> {
        let outcome = ready!(self.password_check.as_mut().ok_or(WRONG_PASSWORD)?.as_mut().poll(cx));
        self.password_check = None;
        self.authenticated = Some(outcome?);
        Poll::Ready(Ok(()))
    }

    fn admit(&mut self, client_id: Arc<str>) -> Result<Admission, End> {
        let Authenticated { identity, proof, lifetime } =
            self.authenticated.take().ok_or(WRONG_PASSWORD)?;
        let lifetime = self.lifetime(lifetime);
        let mut login = Login {
            identity,
            proof,
            listener: self.listener.clone(),
            certificate: self.certificate.take(),
            foreign_origin: self.foreign_origin.take(),
        };
        let policy = self.policy.get();
        policy.admit(&mut login).map_err(|why| match &login.foreign_origin {
            Some(origin) if why == FOREIGN_PAGE => {
                End::closed(why.reason, format!("{}: {origin:.200}", why.detail))
            }
            _ => why.into(),
        })?;
        let (auth, listener) = (&policy.config.auth, policy.current(&self.listener)?);
        let from_user = client_id::from_user(auth, listener, &login.identity, self.claimed_user())?;
        let principal = Principal {
            client_id: from_user.unwrap_or(client_id),
            identity: login.identity.clone(),
        };
        let (policy, scram) = (self.policy.clone(), ScramExchange::default());
        Ok(Admission { principal, login: Box::new(ActiveLogin { policy, login, scram }), lifetime })
    }
}

impl ScramServer for ConnectVerifier {
    fn challenge(&mut self, message: &[u8]) -> Result<String, Violation> {
        self.scram.begin(&self.policy.get(), &self.listener, message)
    }

    fn verify(&mut self, message: &[u8]) -> Result<(Arc<str>, String), Violation> {
        let (account, signature) = self.scram.finish(message)?;
        let user = account.user.clone();
        self.authenticated = Some(Authenticated::of(user.clone(), Proof::Scram(account)));
        Ok((user, signature))
    }
}

impl login::Login for ActiveLogin {
    fn review(&self) -> Result<(), Violation> {
        self.policy.get().review(&self.login)
    }
}

impl ScramServer for ActiveLogin {
    fn challenge(&mut self, message: &[u8]) -> Result<String, Violation> {
        self.scram.begin(&self.policy.get(), &self.login.listener, message)
    }

    fn verify(&mut self, message: &[u8]) -> Result<(Arc<str>, String), Violation> {
        self.scram.finish(message).map(|(account, signature)| (account.user.clone(), signature))
    }
}

impl ScramExchange {
    fn begin(
        &mut self,
        policy: &AuthPolicy,
        listener: &Listener,
        message: &[u8],
    ) -> Result<String, Violation> {
        let (challenge, answer) = policy.challenge(listener, message)?;
        self.0 = Some(Box::new(challenge));
        Ok(answer)
    }

    fn finish(&mut self, message: &[u8]) -> Result<(Arc<Account>, String), Violation> {
        self.0.take().ok_or(WRONG_PASSWORD)?.finish(message)
    }
}
