//! Stored users, roles, bans and tenants, against the real binary.

#[path = "../harness/mod.rs"]
pub mod harness;

mod audit;
mod bans;
mod cli;
mod cluster;
mod fleets;
mod logins;
mod quotas;
mod roles;
pub mod site;
mod tenant_tokens;
mod tenants;
