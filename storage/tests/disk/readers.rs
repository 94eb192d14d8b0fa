use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use keelmq_storage::disk::Disk;
use tempfile::tempdir;

use crate::store::{get, open, put_value, shared, write};

#[test]
fn a_read_finds_the_old_body_or_the_new_while_its_key_is_overwritten() {
    let folder = tempdir().unwrap();
    let disk = open(folder.path());
    let images = [shared(0, 600), shared(1, 600)];
    write(&disk, [put_value(0, &images[0])]);
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                while !is_done.load(Ordering::Relaxed) {
                    assert!(images.contains(&get(&disk, 0).unwrap()));
                    disk.usage();
                }
            });
        }
        (0..3000).for_each(|round| write(&disk, [put_value(0, &images[round % 2])]));
        is_done.store(true, Ordering::Relaxed);
    });
}
