//! What a Mosquitto user brings: its `$SYS` topics, its bridges and its config file.

#[path = "../harness/mod.rs"]
pub mod harness;

mod access;
mod bridge;
mod habits;
mod import;
mod logins;
mod sys;
