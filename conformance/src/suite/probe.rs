//! Before any case: can the broker be reached, which versions does it speak, and what are its limits?

use super::{CannotRun, Limits, Suite};
use crate::client::{self, Client, ErrorKind};
use crate::target::Target;
use crate::wire::{Connect, Publish, Version};

pub(super) struct Probe {
    pub limits: Limits,
    /// Versions that the broker turned down, and how.
    pub refused: Vec<(Version, String)>,
}

/// Tries both versions whatever is `wanted`, because only MQTT 5 announces limits.
pub(super) async fn probe(suite: &Suite, wanted: &[Version]) -> Result<Probe, CannotRun> {
    let mut probe = Probe { limits: Limits::default(), refused: Vec::new() };
    for target in &suite.targets {
        let mut errors = Vec::new();
        for version in [Version::V5, Version::V311] {
            match connect(suite, target, version).await {
                Ok(client) => {
                    if version == Version::V5 {
                        probe.limits.connack = Some(client.connack.clone());
                    }
                    echo(suite, client).await?;
                }
                Err(error) if matches!(error.kind, ErrorKind::Open(_)) => {
                    return Err(CannotRun::Unreachable(error.to_string()));
                }
                Err(error) => errors.push((version, error)),
            }
        }
        // Where one version works, an invalid answer in the other is a fault for the cases to report.
        if errors.len() == 1 {
            errors.retain(|(_, error)| {
                !matches!(error.kind, ErrorKind::Malformed(_) | ErrorKind::Unexpected(_))
            });
        }
        errors.retain(|(version, _)| wanted.contains(version));
        if let Some((_, error)) = errors.first().filter(|_| errors.len() == wanted.len()) {
            return Err(CannotRun::Refused { target: target.to_string(), cause: explain(error) });
        }
        probe.refused.extend(errors.iter().map(|(version, error)| (*version, explain(error))));
    }
    Ok(probe)
}

async fn connect(suite: &Suite, target: &Target, version: Version) -> client::Result<Client> {
    let mut client = Client::open(target, version).await?;
    client.timeout = suite.timeout;
    match client.handshake(Connect::new(version, super::unique_name())).await?.reason {
        0 => Ok(client),
        reason => Err(client::Error {
            kind: ErrorKind::Refused(reason),
            expected: format!("an MQTT {version} connection"),
            transcript: client.transcript().clone(),
        }),
    }
}

fn explain(error: &client::Error) -> String {
    match error.kind {
        ErrorKind::Refused(4 | 5 | 0x86 | 0x87) => {
            format!("{error}; check --username and --password")
        }
        _ => error.to_string(),
    }
}

/// An ACL that hides the suite's topics would otherwise fail every case for the wrong reason.
async fn echo(suite: &Suite, mut client: Client) -> Result<(), CannotRun> {
    let topic = format!("{}/{}", suite.prefix, super::unique_name());
    let round_trip = async {
        client.subscribe(&topic, 0).await?;
        client.publish(Publish::new(&topic, "probe")).await?;
        client.receive().await?;
        client.disconnect().await
    };
    match round_trip.await {
        Err(error) if !matches!(error.kind, ErrorKind::Malformed(_) | ErrorKind::Unexpected(_)) => {
            Err(CannotRun::NoAccess { prefix: suite.prefix.clone(), cause: error.to_string() })
        }
        _ => Ok(()),
    }
}
