//! What a bridge asks for in a CONNECT, and what it can do without.

use keelmq_protocol::{QoS, Version};

use super::plan::Plan;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Offer {
    pub(crate) dialect: Dialect,
    /// Whether it has the user property that asks a KeelMQ for its id. Azure Event Grid refuses any.
    pub(crate) has_broker_id: bool,
    /// For `remote_state_topic`.
    pub(crate) will: Option<WillFlags>,
    pub(crate) is_clean: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct WillFlags {
    pub(crate) qos: QoS,
    pub(crate) retain: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Dialect {
    V5,
    /// With the bit by which Mosquitto's bridges ask for No Local and Retain As Published.
    V311Bridge,
    V311,
}

impl Offer {
    /// All that the plan allows, the best first. There is at least one.
    ///
    /// A clean CONNECT wipes what the upstream has queued for the bridge. So unless the plan asks
    /// for one, a bridge that `has_session` there never makes it.
    pub(crate) fn all(plan: &Plan, has_will: bool, has_session: bool) -> Vec<Self> {
        let sessions = match plan.clean_session {
            Some(is_clean) => vec![is_clean],
            None if has_session => vec![false],
            None => vec![false, true],
        };
        let retains =
            [true, false].into_iter().filter(|it| has_will && (plan.forward_retain || !it));
        let wills = retains.map(|retain| Some(WillFlags { qos: QoS::AtLeastOnce, retain }));
        let mut all = Vec::new();
        for is_clean in sessions {
            for will in wills.clone().chain([None]) {
                for &dialect in Dialect::allowed_by(plan.protocol_version) {
                    let plain = Self { dialect, has_broker_id: false, will, is_clean };
                    let with_id = Self { has_broker_id: true, ..plain };
                    all.extend((dialect == Dialect::V5).then_some(with_id));
                    all.push(plain);
                }
            }
        }
        all
    }

    /// Whether the two ask for the same session and will, apart from the will's QoS.
    pub(crate) fn has_terms_of(self, other: Self) -> bool {
        let terms = |it: Self| (it.is_clean, it.will.map(|will| will.retain));
        terms(self) == terms(other)
    }
}

impl Dialect {
    /// Those to try, the best first. `None` allows any version.
    fn allowed_by(version: Option<Version>) -> &'static [Self] {
        match version {
            None => &[Self::V5, Self::V311Bridge, Self::V311],
            Some(Version::V5) => &[Self::V5],
            Some(Version::V31 | Version::V311) => &[Self::V311Bridge, Self::V311],
        }
    }

    pub(crate) fn version(self) -> Version {
        if self == Self::V5 { Version::V5 } else { Version::V311 }
    }
}
