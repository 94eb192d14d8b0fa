//! The AUTH packets of a SCRAM exchange, before CONNACK and later (MQTT 5, section 4.12).

use keelmq_protocol::{Auth, Packet, Reason, Violation};

use crate::login::SCRAM;
use crate::worker::{Client, Kind};

/// Whether a connected client may authenticate again, and whether it has begun to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reauthentication {
    /// Its CONNECT named no authentication method.
    Forbidden,
    AwaitFirstMessage,
    AwaitFinalMessage,
}

impl Reauthentication {
    /// Takes one step. All other packets flow on between the steps.
    pub(super) fn on_auth(&mut self, client: &mut Client, auth: &Auth) -> Result<(), Violation> {
        let (Kind::Remote { login, .. }, false) = (&mut client.kind, *self == Self::Forbidden)
        else {
            let detail = "AUTH follows a CONNECT with no authentication method";
            return Err(Violation::protocol(detail));
        };
        if *self == Self::AwaitFirstMessage {
            let challenge = login.challenge(data_of(auth, Reason::ReAuthenticate)?)?;
            client.outbound.reply(&packet(Reason::ContinueAuthentication, &challenge));
            *self = Self::AwaitFinalMessage;
            return Ok(());
        }
        // MQTT-4.12.1-2. DISCONNECT has no code for a wrong password.
        let refuse = |detail| Violation::new(Reason::NotAuthorized, detail);
        let outcome = login.verify(data_of(auth, Reason::ContinueAuthentication)?);
        let (user, signature) = outcome.map_err(|why| refuse(why.detail))?;
        if Some(user) != client.principal.identity.user {
            return Err(refuse("a connection cannot change its user"));
        }
        client.outbound.reply(&packet(Reason::Success, &signature));
        *self = Self::AwaitFirstMessage;
        Ok(())
    }
}

pub(super) fn packet(reason: Reason, data: &str) -> Packet<'_> {
    let (method, data) = (Some(SCRAM), Some(data.as_bytes()));
    Packet::Auth(Auth { reason, method, data, reason_string: None })
}

/// MQTT-4.12.0-3, MQTT-4.12.0-5, MQTT-4.12.1-1
pub(super) fn data_of<'a>(auth: &Auth<'a>, expected: Reason) -> Result<&'a [u8], Violation> {
    if auth.method != Some(SCRAM) {
        return Err(Violation::protocol("AUTH names another method than CONNECT did"));
    }
    if auth.reason != expected {
        return Err(Violation::protocol("the reason code of AUTH does not fit this step"));
    }
    Ok(auth.data.unwrap_or_default())
}
