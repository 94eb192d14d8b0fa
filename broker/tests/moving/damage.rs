//! Files that are damaged, foreign or odd. An import that fails leaves nothing.

use std::fs;

use keelmq_conformance::wire::{Connect, Property, Publish, Version};
use rustix::process::Signal;

use crate::harness::{
    Setup, command, each, eventually, expect_numbers, message, messages, persistent,
};
use crate::recorded::{recorded, setup};
use crate::scene;
use crate::source::{STORING, Source, import};

const FILE_HEADER_BYTES: usize = 23;

/// Where each chunk of a `mosquitto.db` starts, with its kind.
pub fn chunks(file: &[u8]) -> Vec<(usize, u8)> {
    let len = |start: usize| u32::from_be_bytes(file[start + 4..start + 8].try_into().unwrap());
    let next = |start: &usize| Some(start + 8 + len(*start) as usize).filter(|it| *it < file.len());
    std::iter::successors(Some(FILE_HEADER_BYTES), next).map(|at| (at, file[at + 3])).collect()
}

fn first_of(kind: u8, file: &[u8]) -> usize {
    chunks(file).into_iter().find(|chunk| chunk.1 == kind).unwrap().0
}

fn last_of(kind: u8, file: &[u8]) -> usize {
    chunks(file).into_iter().rfind(|chunk| chunk.1 == kind).unwrap().0
}

fn small() -> Setup {
    Setup::new("storage.shards = 2")
}

async fn refusal(bytes: &[u8]) -> String {
    let setup = small();
    import(&setup, &setup.write("file", bytes), &[]).await.unwrap_err()
}

#[tokio::test]
async fn damage_is_refused_with_its_place() {
    let file = fs::read(recorded("2.1.2.db")).unwrap();
    let [message, retained, subscription, client] = [2, 4, 5, 6].map(|it| last_of(it, &file));
    let queued = first_of(3, &file);
    for (start, offset, byte, problem) in [
        (message, 3, 9, "of no known kind"),
        (message, 4, 0x7F, "longer than any message"),
        (message, 5, 0x7F, "the file ends inside it"),
        (message, 8 + 30, 3, "QoS"),
        (message, 8 + 17, 1, "fields are longer"),
        (queued, 8 + 13, 99, "unknown direction or state"),
        (queued, 8 + 16, b'?', "a client that is not stored"),
        (retained, 8 + 7, 0x7F, "a message that is not stored"),
        (subscription, 8 + 12, 0xFF, "not valid text"),
        (client, 8 + 15, 99, "length does not fit"),
    ] {
        let mut damaged = file.clone();
        damaged[start + offset] = byte;
        let said = refusal(&damaged).await;
        assert!(said.contains(&format!("at byte {start}: ")) && said.contains(problem), "{said}");
    }
    let said = refusal(&file[..client + 10]).await;
    assert!(
        said.ends_with(&format!("byte {client}: the file ends inside it, at byte {}", client + 10)),
        "{said}"
    );
}

#[tokio::test]
async fn a_file_that_is_cut_between_two_records_is_pointed_out() {
    let (file, setup) = (fs::read(recorded("2.1.2.db")).unwrap(), small());
    let first_retained = first_of(4, &file);
    let said = import(&setup, &setup.write("file", &file[..first_retained]), &[]).await.unwrap();
    assert!(said.warnings[0].ends_with("or the file is cut short"), "{said:?}");
}

#[tokio::test]
async fn a_damaged_sqlite_file_is_refused_with_its_place() {
    let file = fs::read(recorded("2.1.2.sqlite3")).unwrap();
    let mut spoilt = file.clone();
    spoilt[4096..8192].fill(0xAA);
    let said = refusal(&spoilt).await;
    assert!(said.contains("it is damaged") && said.contains("page 2"), "{said}");
    let said = refusal(&file[..file.len() / 2]).await;
    assert!(said.contains("it is damaged"), "{said}");

    let at = file.windows(12).position(|it| it == b"\"identifier\"").unwrap();
    let said = refusal(&[&file[..at], b"_", &file[at + 1..]].concat()).await;
    assert!(said.contains(" of the table base_msgs: its properties cannot be read"), "{said}");
}

#[tokio::test]
async fn any_other_file_is_refused_for_what_it_is() {
    let format = |number: u8| [&fs::read(recorded("2.1.2.db")).unwrap()[..22], &[number]].concat();
    for (bytes, complaint) in [
        (&b""[..], "it is empty"),
        (b"listener 1883\n", "neither a mosquitto.db nor"),
        (&format(4), "format 4, from before Mosquitto 1.6"),
        (&format(7), "format 7, which is later"),
        (&format(6), "the first record is missing"),
    ] {
        let said = refusal(bytes).await;
        assert!(said.contains(complaint), "{said}");
    }
}

#[tokio::test]
async fn the_usual_mistakes_are_named() {
    let setup = small();
    let said = import(&setup, &recorded(""), &[]).await.unwrap_err();
    assert!(said.contains("it is a folder"), "{said}");
    let without_log = fs::read(recorded("killed.sqlite3")).unwrap();
    assert!(refusal(&without_log).await.contains("ends in -wal"));

    let (file, folder) = (recorded("2.1.2.db"), setup.path(""));
    for (flags, advice) in
        [(&["import"][..], "with --data"), (&["import", "--data"], "again with -c")]
    {
        let mut keelmq = command(env!("CARGO_BIN_EXE_keelmq"));
        let output = keelmq.args(flags).arg(&file).current_dir(&folder).output().unwrap();
        assert!(String::from_utf8_lossy(&output.stderr).contains(advice), "{output:?}");
    }
}

#[tokio::test]
async fn a_start_that_has_found_its_port_taken_does_not_stand_in_the_way() {
    let mut source = Source::start(STORING).await;
    source.subscribe_and_leave(persistent(Version::V5, "device"), "t", 1).await;
    let setup = Setup::new(&format!("[[listeners]]\nbind = '{}'", source.address));
    assert!(setup.refusal().await.contains("in use") && setup.data_dir().exists());
    import(&setup, &source.stop().await, &[]).await.unwrap();
    assert!(setup.start().await.session("device").await.is_some());
}

#[tokio::test]
async fn a_folder_that_has_data_is_left_alone() {
    let mut broker = small().start().await;
    broker.publish([message("kept", 1, 0).retain()]).await;
    let file = recorded("2.1.2.db");
    for complaint in ["in use", "is not empty"] {
        let output = broker.setup.keelmq(&["import", "--data", file.to_str().unwrap()]).await;
        assert!(String::from_utf8_lossy(&output.stderr).contains(complaint), "{output:?}");
        if broker.is_started() {
            broker.stop(crate::harness::Stop::Term).await;
        }
    }
    broker.resume().await;
    assert_eq!(broker.status().await.retained, 1);
}

/// `KEELMQ_SEEDS` says how many changes of each file are tried.
#[test]
fn a_file_with_any_change_is_refused_or_gives_a_broker_that_serves() {
    let seeds: u64 = std::env::var("KEELMQ_SEEDS").map_or(20, |it| it.parse().unwrap());
    each(["1.6.9.db", "2.1.2.db", "2.1.2.sqlite3"], async |name| {
        let file = fs::read(recorded(name)).unwrap();
        let used = Vec::from_iter((0..file.len()).filter(|at| file[*at] != 0));
        for seed in 0..seeds {
            println!("{name}: seed {seed}");
            let (mut changed, mut rng, setup) =
                (file.clone(), fastrand::Rng::with_seed(seed), small());
            for _ in 0..rng.usize(1..4) {
                changed[rng.choice(&used).unwrap() - rng.usize(..2).min(used[0])] ^=
                    1 << rng.u8(..8);
            }
            if import(&setup, &setup.write("file", changed), &[]).await.is_ok() {
                let broker = setup.start().await;
                for id in ["v3", "v5", "slow"] {
                    let mut client = broker.connect(persistent(Version::V5, id)).await;
                    client.ping().await.unwrap();
                }
            }
        }
    });
}

#[tokio::test]
async fn the_file_of_a_big_endian_or_a_32_bit_machine_reads_the_same() {
    let file = fs::read(recorded("2.1.2.db")).unwrap();
    let (mut other, all) = (file[..FILE_HEADER_BYTES].to_vec(), chunks(&file));
    let ends = all.iter().skip(1).map(|chunk| chunk.0).chain([file.len()]);
    for (&(start, kind), end) in all.iter().zip(ends) {
        let mut body = file[start + 8..end].to_vec();
        // The 64-bit numbers come first. An x86 aligns them to four bytes, and so pads less.
        let (numbers, padding) = match kind {
            1 => (1, 12..16),
            2 => (2, 0..0),
            5 => (0, 0..0),
            6 => (1, 20..24),
            _ => (1, 0..0),
        };
        // Its dates have 32 bits and a sign, and those of the scene are after 2038.
        if let Some(date) = body.chunks_mut(8).nth(usize::from(kind == 2))
            && [2, 6].contains(&kind)
            && date[3] >= 0x80
        {
            date[4..].fill(0xFF);
        }
        body.chunks_mut(8).take(numbers).for_each(<[u8]>::reverse);
        body.drain(padding);
        other.extend([u32::from(kind), body.len() as u32].map(u32::to_be_bytes).concat());
        other.extend(body);
    }
    let setup = setup();
    import(&setup, &setup.write("file", other), &[]).await.unwrap();
    scene::check(&setup.start().await).await;
}

#[tokio::test]
async fn packet_ids_in_flight_survive_their_wrap() {
    let mut source = Source::start(&format!("{STORING}\nmax_inflight_messages 1000")).await;
    let mut device = source.connect(persistent(Version::V311, "device")).await;
    device.subscribe("t", 1).await.unwrap();
    let mut publisher = source.connect(Connect::new(Version::V311, "publisher")).await;
    for _ in 0..65_533 / 923 {
        publisher.publish_all(messages("t", 1, 0..923)).await.unwrap();
        device.receive_each(923, drop).await.unwrap();
    }
    publisher.publish_all(messages("t", 1, 0..4)).await.unwrap();
    let mut ids = Vec::new();
    for _ in 0..4 {
        ids.push(device.expect_publish().await.unwrap().id);
    }
    assert_eq!(ids, [65_534, 65_535, 1, 2]);
    device.hang_up().await.unwrap();

    let setup = small();
    import(&setup, &source.stop().await, &[]).await.unwrap();
    let broker = setup.start().await;
    let got = broker.connect(persistent(Version::V311, "device")).await.receive_many(4).await;
    let expected = messages("t", 1, 0..4).zip(ids).map(|(it, id)| it.id(id).dup());
    assert_eq!(got.unwrap(), Vec::from_iter(expected));
}

#[tokio::test]
async fn a_subscription_with_a_special_prefix_is_pointed_out_and_can_be_ended() {
    let mut source = Source::start(STORING).await;
    source.subscribe_and_leave(persistent(Version::V5, "device"), "$queue/t", 1).await;
    let setup = small();
    let said = import(&setup, &source.stop().await, &[]).await.unwrap();
    assert!(said.warnings[0].ends_with(r#"here ("$queue/t" of "device")"#), "{said:?}");
    let broker = setup.start().await;
    let mut device = broker.connect(persistent(Version::V5, "device")).await;
    for reason in [0, 0x11] {
        assert_eq!(device.unsubscribe("$queue/t").await.unwrap().reasons, [reason]);
    }
}

#[tokio::test]
async fn a_subscription_without_a_session_is_left_out_with_a_warning() {
    let (mut file, setup) = (fs::read(recorded("2.1.2.db")).unwrap(), small());
    let client_id = last_of(5, &file) + 8 + 12;
    file[client_id] = b'?';
    let said = import(&setup, &setup.write("file", file), &[]).await.unwrap();
    assert!(said.warnings[0].starts_with("left out a subscription whose session"), "{said:?}");
}

#[tokio::test]
async fn a_message_with_a_property_that_would_block_its_reader_arrives_without_it() {
    let mut source = Source::start(STORING).await;
    source.subscribe_and_leave(persistent(Version::V5, "device"), "t", 1).await;
    let odd = Publish::new("t", "x").qos(1).with(Property::user("a", "\u{feff}"));
    let mut publisher = source.connect(Connect::new(Version::V5, "")).await;
    publisher.publish(odd.with(Property::user("b", "c"))).await.unwrap();

    let setup = small();
    let said = import(&setup, &source.stop().await, &[]).await.unwrap();
    assert!(said.warnings[0].starts_with("a message has lost a property"), "{said:?}");
    let broker = setup.start().await;
    let got = broker.connect(persistent(Version::V5, "device")).await.receive().await.unwrap();
    assert_eq!(got.properties.user(), [("b", "c")]);
}

#[tokio::test]
async fn a_file_that_mosquitto_saved_while_it_ran_is_imported_with_a_warning() {
    let source = Source::start(STORING).await;
    source.subscribe_and_leave(persistent(Version::V5, "device"), "t", 1).await;
    source.connect(Connect::new(Version::V5, "")).await.publish(message("t", 1, 0)).await.unwrap();
    source.signal(Signal::USR1);
    let (file, setup) = (source.path("mosquitto.db"), small());
    eventually("the file", async || fs::metadata(&file)).await;
    let said = import(&setup, &file, &[]).await.unwrap();
    assert!(said.warnings[0].starts_with("Mosquitto had not stopped"), "{said:?}");
    let broker = setup.start().await;
    expect_numbers(&mut broker.connect(persistent(Version::V5, "device")).await, 0..1).await;
}
