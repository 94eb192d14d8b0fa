//! Stored users, roles, bans and tenants, against the real binary.

#[path = "../harness/mod.rs"]
pub mod harness;

pub mod site;
