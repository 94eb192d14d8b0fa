//! Translates between the names that a caller uses and those that the broker stores.
//!
//! A handler qualifies each name that it is given, and localizes each name that it answers with. A
//! tenant then has no way to spell a name outside itself. For the operator nothing changes.

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use keelmq_protocol::Namespace;

use super::caller::Caller;
use super::error::ApiError;

/// The names that a caller can reach: those of one tenant, or all.
#[derive(Clone)]
pub struct Scope(Option<Namespace>);

impl Scope {
    pub const ALL: Self = Self(None);

    pub fn of(namespace: Namespace) -> Self {
        Self(Some(namespace))
    }

    pub fn namespace(&self) -> Option<&Namespace> {
        self.0.as_ref()
    }

    /// What all its qualified topics and client ids start with.
    pub fn prefix(&self) -> &str {
        self.0.as_ref().map_or("", Namespace::prefix)
    }

    /// The topic whose children are its first levels.
    pub fn root(&self) -> Option<String> {
        self.prefix().strip_suffix('/').map(String::from)
    }

    /// For a topic, a pattern or a client id.
    pub fn qualify(&self, local: &str) -> String {
        [self.prefix(), local].concat()
    }

    /// `None` if the topic, pattern or client id is outside.
    pub fn localize(&self, name: &str) -> Option<String> {
        name.strip_prefix(self.prefix()).map(String::from)
    }

    /// For a name that was found by a qualified one. Should it be outside, it comes out empty.
    pub fn localize_own(&self, name: &str) -> String {
        self.localize(name).unwrap_or_default()
    }

    pub fn qualify_group(&self, local: &str) -> String {
        self.0.as_ref().map_or(local.into(), |it| it.qualify_group(local))
    }

    pub fn localize_group<'a>(&self, group: &'a str) -> Option<&'a str> {
        self.0.as_ref().map_or(Some(group), |it| it.localize_group(group))
    }

    /// For the filter of a subscription, which may name a group or a replay.
    pub fn localize_filter(&self, filter: &str) -> Option<String> {
        self.0.as_ref().map_or(Some(filter.into()), |it| it.localize_filter(filter))
    }
}

impl<S: Sync> FromRequestParts<S> for Scope {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, ApiError> {
        Ok(Caller::from_request_parts(parts, state).await?.scope())
    }
}
