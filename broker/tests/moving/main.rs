//! `keelmq import --data`, on files that a real Mosquitto has written.

#[path = "../harness/mod.rs"]
pub mod harness;

mod bridges;
mod checklist;
mod damage;
mod mounts;
mod owners;
mod plugin;
mod recorded;
mod scene;
mod size;
mod source;
