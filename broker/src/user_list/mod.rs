//! Files that list users, as rows for the directory.

pub mod dynamic_security;
