//! The journal, on simulated files and on real ones.

mod damage;
mod model;
mod real_files;
mod records;
mod space;
