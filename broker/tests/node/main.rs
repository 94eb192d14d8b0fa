//! One node, as its users meet it: the real binary, real sockets and a real disk.

#[path = "../harness/mod.rs"]
pub mod harness;
#[path = "../soak/workloads.rs"]
pub mod workloads;

mod budget;
mod caps;
mod clients;
mod clock;
mod crashes;
mod damage;
mod delivery;
mod fan_out;
mod footprint;
mod full_disk;
mod large_messages;
mod large_queues;
mod limits;
mod logs;
mod malformed;
mod oddities;
mod process;
mod queued_qos0;
mod quotas;
mod repair;
mod retained;
mod service;
mod sessions;
mod slow_readers;
mod spikes;
mod wills;
