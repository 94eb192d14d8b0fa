use std::io::{self, Read};

use proptest::prelude::*;

use super::*;

const CLEAN: &str = "name,password,tenant,roles,client_id,disabled\n\
                     zoë,s3cret,acme,a;b,c-1,true\n\
                     007,other,,,,\n";

fn users(format: Format, file: impl Read) -> Result<Vec<(u64, Name, ListedUser)>, String> {
    let user = |entry: Entry| match entry.record {
        Record::User(user) => (entry.line.unwrap(), entry.name, user),
        Record::Role(_) => panic!("only JSON has roles"),
    };
    let list = format.read(file).map_err(|it| it.to_string())?;
    list.entries.map(|it| it.map(user).map_err(|it| it.to_string())).collect()
}

fn without_lines(file: &[u8]) -> Result<Vec<(Name, ListedUser)>, String> {
    Ok(users(Format::Csv, file)?.into_iter().map(|(_, name, user)| (name, user)).collect())
}

fn hash() -> String {
    crate::auth::secrets::generate_password().unwrap().1
}

#[test]
fn each_column_fills_its_field() {
    let full = ListedUser {
        password: Password::Plain("s3cret".into()),
        tenant: Some("acme".into()),
        roles: Some(["a".into(), "b".into()].into()),
        client_id: Some(Some("c-1".into())),
        is_disabled: Some(true),
    };
    let empty = ListedUser {
        password: Password::Plain("other".into()),
        tenant: None,
        roles: Some([].into()),
        client_id: Some(None),
        is_disabled: None,
    };
    let expected = vec![(2, "zoë".into(), full), (3, "007".into(), empty)];
    assert_eq!(users(Format::Csv, CLEAN.as_bytes()), Ok(expected));
    assert_eq!(without_lines(b"user\na"), Ok(vec![("a".into(), ListedUser::default())]));
}

#[test]
fn a_csv_file_reads_the_same_however_it_is_saved() {
    let utf16 = |to_bytes: fn(u16) -> [u8; 2]| {
        Vec::from_iter(format!("\u{feff}{CLEAN}").encode_utf16().flat_map(to_bytes))
    };
    let (header, rows) = CLEAN.split_once('\n').unwrap();
    let texts = [
        format!("\u{feff}{CLEAN}"),
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace('\n', "\r"),
        CLEAN.replace('\n', "\r\r\n"),
        CLEAN.trim_end().into(),
        format!("{CLEAN}\x1a"),
        format!("```csv\n{CLEAN}```\n"),
        CLEAN.replace(',', "\t"),
        CLEAN.replace(',', "|"),
        CLEAN.replace(',', ", "),
        CLEAN.replace('\n', ",,\n"),
        CLEAN.replace('\n', "\n,,,,,\n \n"),
        CLEAN.replace("a;b", "\"a, b\"").replace("true", "TRUE"),
        format!("sep=;\n{}", CLEAN.replace(',', ";").replace("a;b", "a,b")),
        format!("Devices,,,,,\n# exported in May\n\n{CLEAN}"),
        format!("User Name,PASSWORD,Tenant ,Role,Client-ID,Disabled\n{rows}"),
        format!("{header}\n{}", rows.replacen('\n', &format!("\n\u{feff}{header}\n"), 1)),
        CLEAN.lines().map(|line| format!("\"{}\"\n", line.replace(',', "\",\""))).collect(),
    ];
    let files = texts.into_iter().map(String::into_bytes);
    for file in files.chain([utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)]) {
        let text = String::from_utf8_lossy(&file);
        assert_eq!(without_lines(&file), without_lines(CLEAN.as_bytes()), "for {text:?}");
    }
}

#[test]
fn a_bad_csv_file_is_told_its_line_and_its_cause_but_no_password() {
    let hash_as_password = format!("name,password\na,{}", hash());
    let cases: [(&[u8], &str); 20] = [
        (b"", "the file has no users"),
        (b"a,s3cret\nb,s3cret", "line 1: the first row must be a header"),
        (b"user,s3cret", "line 1: column 2 is unknown"),
        (b"\nname,pasword", "line 2: the column \"pasword\" is unknown"),
        (b"name,user", "line 1: two columns stand for `name`"),
        (b"name,password\r\n\r\na,s3cret,x", "line 3: the header has 2 cells, and this row has 3"),
        (b"name,password,roles\ra,s3cret", "line 2: the header has 3 cells, and this row has 2"),
        (b"name,\na,s3cret", "line 2: column 2 has a value, but no heading"),
        (b"name,password\na,\"s3cret\nb,x", "line 2: a quote is not closed"),
        (b"name, password\na, \"s3cret\"", "line 2: the cell under `password` has a space before"),
        (b"name,password\na,s3cret ", "line 2: the password starts or ends with a space"),
        (b"name,password\na,NULL", "line 2: the cell under `password` stands for a missing value"),
        (b"name\n3.56938E+14", "line 2: the cell under `name` is a number that a spreadsheet"),
        (b"name,password\n#a,s3cret", "line 2: CSV has no comments"),
        (b"name,password\n,s3cret", "line 2: the user name \"\" is empty"),
        (b"name,password\nzo\xeb,s3cret", "line 2: this is not UTF-8 text"),
        (b"name,password_hash\na,s3cret", "line 2: the password is not a known hash"),
        (b"name,password,password_hash\na,s3cret,none", "line 2: give only one of"),
        (b"name,disabled\na,s3cret", "line 2: the cell under `disabled` must be true, false"),
        (hash_as_password.as_bytes(), "line 2: the password is a hash"),
    ];
    for (file, start) in cases {
        let error = without_lines(file).unwrap_err();
        assert!(error.starts_with(start) && !error.contains("s3cret"), "{error:?} for {start:?}");
    }
}

#[test]
fn a_line_without_end_is_refused_at_its_limit() {
    for format in [Format::Csv, Format::PasswordFile] {
        let error = users(format, io::repeat(b'x')).unwrap_err();
        assert_eq!(error, "line 1: the line is longer than 64 KiB");
    }
}

#[test]
fn a_password_file_skips_comments_and_counts_their_lines() {
    let hash = hash();
    let file = format!("\u{feff}# fleet\r\n\r\n a : {hash} \r\n");
    let user = ListedUser { password: Password::Hash(hash.into()), ..ListedUser::default() };
    assert_eq!(users(Format::PasswordFile, file.as_bytes()), Ok(vec![(3, "a".into(), user)]));
    let error = users(Format::PasswordFile, format!("{file}b:s3cret").as_bytes()).unwrap_err();
    assert_eq!(error, "line 4: the password is not a known hash");
}

#[test]
fn generating_keeps_each_user_on_its_line_and_names_as_text() {
    let file =
        "Title\nname,roles,password\n\n=1+1,a|b,\nold,,\n\n\"a;=b\",,\n''=c,,\nown,,\"x\"\"y\"\n";
    let (list, mut hashed, mut out) = (Format::Csv.read(file.as_bytes()).unwrap(), vec![], vec![]);
    let generated = generate_passwords(list, |name| name == "old", &mut hashed, &mut out).unwrap();
    assert_eq!(generated, Generated { passwords: 3, escaped_names: 2 });

    let text = String::from_utf8(out.clone()).unwrap();
    let cells = Vec::from_iter(text.lines().map(|line| line.rsplit_once(',').unwrap().0));
    assert_eq!(cells, ["name", "'=1+1", "\"a;=b\"", "''=c"]);
    let mut passwords = without_lines(&out).unwrap().into_iter();
    let mut sent = users(Format::Csv, &hashed[..]).unwrap();
    for (_, name, user) in &mut sent {
        if let Password::Hash(hash) = &user.password {
            let (owner, listed) = passwords.next().unwrap();
            let Password::Plain(password) = listed.password else { panic!("{listed:?}") };
            assert!(
                owner == *name && crate::auth::secrets::is_password_of(hash, password.as_bytes())
            );
            user.password = Password::Missing;
        }
    }
    assert_eq!((passwords.count(), Ok(sent)), (0, users(Format::Csv, file.as_bytes())));
}

proptest! {
    #[test]
    fn any_rows_are_refused_or_survive_being_written_again(rows in "[a'=,;\" #\t\r\n\u{feff}é]{0,16}") {
        let file = format!("name,password,roles\n{rows},x,{rows}");
        if let Ok(expected) = users(Format::Csv, file.as_bytes()) {
            let (list, mut hashed) = (Format::Csv.read(file.as_bytes()).unwrap(), Vec::new());
            generate_passwords(list, |_| true, &mut hashed, io::sink()).unwrap();
            prop_assert_eq!(users(Format::Csv, &hashed[..]), Ok(expected));
        }
    }
}
