//! One node, as its users meet it: the real binary, real sockets and a real disk.

#[path = "../harness/mod.rs"]
pub mod harness;
