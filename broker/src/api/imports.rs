//! The import of a file that lists users.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// What has been imported, or in a dry run what would be.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct Imported {
    pub users: u64,
    pub roles: u64,
    /// What the operator should know of it, a sentence each.
    pub notes: Vec<String>,
    /// Only this answer shows them. A dry run has none.
    pub generated: Vec<GeneratedPassword>,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct GeneratedPassword {
    pub name: String,
    pub password: String,
}
