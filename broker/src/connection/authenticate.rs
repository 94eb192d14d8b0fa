//! How a connection proves who it is: by a certificate, a password, or the AUTH packets of a SCRAM
//! exchange, before CONNACK and later (MQTT 5, section 4.12).

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use keelmq_protocol::{Auth, Connect, Packet, Reason, Version, Violation};

use super::input::next_frame;
use super::{End, Session, Socket};
use crate::auth::{Admission, FOREIGN_PAGE, Gate, Login, NO_SUCH_METHOD, Proof, SCRAM};
use crate::config::{CertificateName, Credentials, Listener};
use crate::outbound::Encoder;
use crate::transport::Certificate;
use crate::worker::Worker;

/// No SCRAM message comes near this.
const MAX_AUTH_BYTES: usize = 64 << 10;

/// The name in the client's certificate that a listener has asked for, if it has.
pub fn certified(
    socket: &Socket,
    which: Option<CertificateName>,
) -> Result<Option<&str>, Violation> {
    let Some(which) = which else { return Ok(None) };
    let detail = match which {
        CertificateName::Common => "the client's certificate has no common name",
        CertificateName::Alternative => {
            "the client's certificate has no DNS name, URI or email address"
        }
    };
    let name = socket.certificate.as_ref().and_then(|certificate| certificate.name(which));
    name.map(Some).ok_or(Violation::new(Reason::NotAuthorized, detail))
}

/// Any name and password in the CONNECT are ignored.
pub fn by_certificate(user: &str, connect: &Connect<'_>) -> Result<Admission, Violation> {
    match connect.auth_method {
        Some(_) => Err(NO_SUCH_METHOD), // MQTT-4.12.0-1
        None => Ok(Admission::of(user.into(), Proof::Certificate)),
    }
}

/// How long until its token or its certificate expires, and what to tell the client then.
pub fn lifetime(
    admission: &Admission,
    certificate: Option<&Certificate>,
) -> Option<(Duration, Violation)> {
    let token = admission.lifetime.map(|it| (it, "the token has expired"));
    let certificate =
        certificate.and_then(Certificate::lifetime).map(|it| (it, Certificate::EXPIRED));
    let (time, detail) = token.into_iter().chain(certificate).min()?;
    Some((time, Violation::new(Reason::MaximumConnectTime, detail)))
}

/// Moves what the transport has learnt of the client into its login.
pub fn admit(
    gate: &Gate,
    socket: &mut Socket,
    listener: &Arc<Listener>,
    client_id: Arc<str>,
    admission: Admission,
) -> Result<Login, End> {
    let (certificate, origin) = (socket.certificate.take(), socket.foreign_origin.take());
    let login = gate.admit(client_id, listener.clone(), (certificate, origin.clone()), admission);
    login.map_err(|why| match origin.filter(|_| why == FOREIGN_PAGE) {
        Some(origin) => End::dismissed(why.reason, format!("{}: {origin:.200}", why.detail)),
        None => why.into(),
    })
}

/// Checks a name and password, or a token. It gives up if the client does, which spares the hash.
pub async fn by_password(
    gate: &Gate,
    socket: &mut Socket,
    listener: &Listener,
    connect: &Connect<'_>,
    client_id: &str,
) -> Result<Admission, End> {
    let credentials = Credentials {
        client_id: client_id.into(),
        username: connect.username.map(Into::into),
        password: connect.password.map(Into::into),
        peer: socket.peer,
        listener: listener.bind,
    };
    let hangs_up = async {
        // A client that has sent more is served even if it has gone since.
        match poll_fn(|cx| socket.poll_input(cx, |_| Some(()))).await {
            Ok(_) => std::future::pending().await,
            Err(error) => error,
        }
    };
    tokio::select! {
        biased;
        admission = gate.authenticate(listener, credentials) => Ok(admission?),
        error = hangs_up => Err(error.into()),
    }
}

/// Runs the exchange that a CONNECT has begun. Its last message is returned, for the CONNACK.
pub async fn by_exchange(
    gate: &Gate,
    socket: &mut Socket,
    listener: &Listener,
    connect: &Connect<'_>,
    mut encoder: Encoder,
) -> Result<(Admission, String), End> {
    if connect.auth_method != Some(SCRAM) {
        return Err(NO_SUCH_METHOD.into()); // MQTT-4.12.0-1
    }
    let (challenge, answer) = gate.challenge(listener, connect.auth_data.unwrap_or_default())?;
    encoder.packet(&step(Reason::ContinueAuthentication, &answer));
    let take = |input: &mut &[u8]| {
        next_frame(input, MAX_AUTH_BYTES).map(|frame| frame.map(Vec::from)).transpose()
    };
    let read = poll_fn(|cx| {
        socket.write(cx, &mut encoder.buffer);
        loop {
            if let Some(frame) = std::task::ready!(socket.poll_input(cx, take))? {
                return Poll::Ready(frame);
            }
        }
    });
    let frame = tokio::time::timeout(gate.config.limits.connect_timeout, read).await;
    let detail = "no AUTH has arrived within limits.connect_timeout";
    let frame = frame.or(Err(Violation::new(Reason::NotAuthorized, detail)))??;
    let data = match Packet::decode(&frame, Version::V5)? {
        Packet::Auth(auth) => data_of(&auth, Reason::ContinueAuthentication)?,
        Packet::Disconnect(_) => {
            return Err(End::Goodbye { discard_will: true, expiry_secs: None });
        }
        _ => return Err(Violation::protocol("only AUTH may precede CONNACK").into()), // MQTT-3.1.2-30
    };
    let (account, answer) = challenge.finish(data)?;
    Ok((Admission::of(account.user.clone(), Proof::Scram(account)), answer))
}

impl Session {
    /// A step of a re-authentication, during which all other packets flow on.
    pub(super) fn on_auth(
        &mut self,
        worker: &mut Worker,
        auth: &Auth<'_>,
    ) -> Result<(), Violation> {
        let client = worker.clients.own(self.id);
        let Proof::Scram(known) = &client.login.proof else {
            return Err(Violation::protocol(
                "AUTH follows a CONNECT with no authentication method",
            ));
        };
        let Some(challenge) = self.challenge.take() else {
            let data = data_of(auth, Reason::ReAuthenticate)?;
            let (challenge, answer) = worker.gate.challenge(&client.login.listener, data)?;
            self.challenge = Some(Box::new(challenge));
            client.outbound.reply(&step(Reason::ContinueAuthentication, &answer));
            return Ok(());
        };
        // MQTT-4.12.1-2. DISCONNECT has no code for a wrong password.
        let refuse = |detail| Violation::new(Reason::NotAuthorized, detail);
        let outcome = challenge.finish(data_of(auth, Reason::ContinueAuthentication)?);
        let (account, answer) = outcome.map_err(|refusal| refuse(refusal.detail))?;
        if account.user != known.user {
            return Err(refuse("a connection cannot change its user"));
        }
        client.outbound.reply(&step(Reason::Success, &answer));
        Ok(())
    }
}

fn step(reason: Reason, data: &str) -> Packet<'_> {
    Packet::Auth(Auth {
        reason,
        method: Some(SCRAM),
        data: Some(data.as_bytes()),
        reason_string: None,
    })
}

/// MQTT-4.12.0-3, MQTT-4.12.0-5, MQTT-4.12.1-1
fn data_of<'a>(auth: &Auth<'a>, expected: Reason) -> Result<&'a [u8], Violation> {
    if auth.method != Some(SCRAM) {
        return Err(Violation::protocol("AUTH names another method than CONNECT did"));
    }
    if auth.reason != expected {
        return Err(Violation::protocol("the reason code of AUTH does not fit this step"));
    }
    Ok(auth.data.unwrap_or_default())
}
