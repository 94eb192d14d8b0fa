//! `keelmq users import`.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use keelmq::api::{Imported, UserPage};
use keelmq::user_list::{self, Entry, Format, Generated, ListedUser, Password, Record};

use crate::admin::{self, AdminClient, escape};
use crate::answer::Answer;
use crate::error::Error;
use crate::output::Output;
use crate::table::plain;

/// From this many on, the operator is told of the wait before it begins.
const MANY_PLAIN_PASSWORDS: u64 = 100;

#[derive(clap::Args)]
pub struct Options {
    /// A CSV file, a password file, or Mosquitto's dynamic-security JSON
    file: PathBuf,

    /// By default, .csv and .tsv are CSV, .json is dynamic security, and all else is a password file
    #[arg(long)]
    format: Option<Format>,

    /// Change the users and roles that exist. A user keeps what the file has no column for
    #[arg(long)]
    replace: bool,

    /// The tenant of the rows that name none
    #[arg(long)]
    tenant: Option<String>,

    /// A role for the users that name none. It may be given several times
    #[arg(long = "role", value_name = "ROLE")]
    roles: Vec<String>,

    /// Generate a password for each user that has none, and write them to this new file
    #[arg(long, value_name = "OUT.csv")]
    generate_passwords: Option<PathBuf>,

    /// Check all of the file, and change nothing
    #[arg(long)]
    dry_run: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum ImportError {
    #[error("{}: {cause}. Nothing has been imported", file.display())]
    Refused { file: PathBuf, cause: String },
    #[error("--generate-passwords needs a CSV file; name it *.csv, or add --format csv")]
    NotCsv,
    #[error("{} exists, and may hold passwords that are in use. Name another file", .0.display())]
    Exists(PathBuf),
    #[error("cannot write {}: {cause}. Nothing has been imported", path.display())]
    Write { path: PathBuf, cause: io::Error },
    #[error("{cause}. Keep {} until `keelmq audit` shows whether its users exist", path.display())]
    Uncertain { path: PathBuf, cause: Box<Error> },
}

/// The file for generated passwords. Dropping it removes the file, unless its users may exist.
struct PasswordsOut<'a> {
    path: &'a Path,
    file: File,
    is_kept: bool,
}

pub async fn run(admin: &AdminClient, options: Options, output: Output) -> Result<(), Error> {
    let file = File::open(&options.file).map_err(|cause| options.unreadable(cause))?;
    let (answer, generated) = match &options.generate_passwords {
        Some(path) => generate_and_send(admin, &options, file, path).await?,
        None => (send(admin, &options, file).await?, Generated::default()),
    };
    output.print(&answer, |imported| report(&options, imported, &generated))
}

/// The passwords are on disk before their hashes are sent, so no failure can lose one that is in use.
async fn generate_and_send(
    admin: &AdminClient,
    options: &Options,
    file: File,
    path: &Path,
) -> Result<(Answer<Imported>, Generated), Error> {
    if options.format() != Format::Csv {
        return Err(ImportError::NotCsv.into());
    }
    let known = users_with_passwords(admin, options.replace).await?;
    let list = Format::Csv.read(file).map_err(|cause| options.refusal(cause))?;
    list.notes.iter().for_each(|note| tell(note));
    let unwritable = |cause| ImportError::Write { path: path.into(), cause };
    let mut out = PasswordsOut::create(path)?;
    let mut hashed = tempfile::tempfile_in(out.folder()).map_err(unwritable)?;
    let passwords: &mut dyn Write = if options.dry_run { &mut io::sink() } else { &mut out.file };
    let generated =
        user_list::generate_passwords(list, |it| known.contains(it), &hashed, passwords).map_err(
            |error| match error {
                user_list::Error::Io(cause) => unwritable(cause).into(),
                cause => options.refusal(cause),
            },
        )?;
    out.sync().and_then(|()| hashed.rewind()).map_err(unwritable)?;

    let sent = send(admin, options, hashed).await;
    let is_refused = matches!(sent, Err(Error::UsersImport(ImportError::Refused { .. })));
    out.is_kept = !is_refused && !options.dry_run && generated.passwords > 0;
    match sent {
        Err(cause) if out.is_kept => {
            Err(ImportError::Uncertain { path: path.into(), cause: cause.into() }.into())
        }
        sent => Ok((sent?, generated)),
    }
}

/// They keep their passwords, so that importing a file again locks no device out. Without `replace`
/// they are refused, and it is enough to see that the broker answers.
async fn users_with_passwords(
    admin: &AdminClient,
    replace: bool,
) -> Result<HashSet<String>, Error> {
    let (mut names, mut query) = (HashSet::new(), String::from("limit=1"));
    loop {
        let page = admin.get::<UserPage>(&format!("users?{query}")).await?.body()?;
        names.extend(page.users.into_iter().filter(|it| it.scheme.is_some()).map(|it| it.name));
        match page.next {
            _ if !replace => return Ok(HashSet::new()),
            Some(next) => query = format!("limit=1000&cursor={next}"),
            None => return Ok(names),
        }
    }
}

async fn send(
    admin: &AdminClient,
    options: &Options,
    mut file: File,
) -> Result<Answer<Imported>, Error> {
    let about = file.metadata().map_err(|cause| options.unreadable(cause))?;
    if about.is_dir() {
        return Err(options.unreadable(io::ErrorKind::IsADirectory.into()));
    }
    // A pipe can be read only once.
    if about.is_file() && options.format() == Format::Csv {
        let count = count_plain_passwords(&file).map_err(|cause| options.refusal(cause))?;
        if count >= MANY_PLAIN_PASSWORDS && !options.dry_run {
            user_list::slow_hash_note(count).inspect(|note| tell(note));
        }
        file.rewind().map_err(|cause| options.unreadable(cause))?;
    }
    admin.upload(&options.path(), file).await.map_err(|error| match error {
        admin::Error::Refused(cause) => options.refusal(cause),
        error => error.into(),
    })
}

/// This also finds a malformed row before the broker has spent its time on those above it.
fn count_plain_passwords(file: &File) -> Result<u64, user_list::Error> {
    let is_plain = |entry: Entry| {
        matches!(entry.record, Record::User(ListedUser { password: Password::Plain(_), .. }))
    };
    Format::Csv.read(file)?.entries.map(|entry| Ok(u64::from(is_plain(entry?)))).sum()
}

fn report(options: &Options, imported: &Imported, generated: &Generated) -> String {
    let count = |count, what| format!("{count} {what}{}", if count == 1 { "" } else { "s" });
    let mut what = count(imported.users, "user");
    if imported.roles > 0 {
        what += &format!(" and {}", count(imported.roles, "role"));
    }
    let mut lines = vec![match options.dry_run {
        true => format!("Would import {what}. Nothing has been changed."),
        false => format!("Imported {what}."),
    }];
    let passwords = count(generated.passwords, "password");
    lines.extend(options.generate_passwords.as_ref().map(|path| match generated.passwords {
        0 => format!("No user needs a password, so there is no {}.", path.display()),
        _ if options.dry_run => format!("Would generate {passwords}."),
        _ => format!("Wrote {passwords} to {}, which is the only copy.", path.display()),
    }));
    if generated.escaped_names > 0 {
        lines.push(format!(
            "note: Names that start with =, +, - or @ have an apostrophe before them there, so that \
             a spreadsheet shows them as text: {}. It is not part of the name.",
            generated.escaped_names
        ));
    }
    lines.extend(imported.notes.iter().map(|note| format!("note: {}", plain(note))));
    lines.join("\n")
}

fn tell(note: &str) {
    _ = writeln!(io::stderr(), "note: {note}");
}

impl Options {
    fn format(&self) -> Format {
        let extension = self.file.extension().unwrap_or_default().to_ascii_lowercase();
        self.format.unwrap_or(match extension.to_str() {
            Some("csv" | "tsv") => Format::Csv,
            Some("json") => Format::DynamicSecurity,
            _ => Format::PasswordFile,
        })
    }

    fn path(&self) -> String {
        let Self { replace, dry_run, .. } = self;
        let (format, roles) = (self.format().name(), escape(&self.roles.join(",")));
        let tenant = escape(self.tenant.as_deref().unwrap_or_default());
        format!(
            "imports?format={format}&replace={replace}&dry_run={dry_run}&tenant={tenant}&roles={roles}"
        )
    }

    fn refusal(&self, cause: impl ToString) -> Error {
        ImportError::Refused { file: self.file.clone(), cause: cause.to_string() }.into()
    }

    fn unreadable(&self, cause: io::Error) -> Error {
        Error::Input { name: self.file.display().to_string(), cause }
    }
}

impl<'a> PasswordsOut<'a> {
    fn create(path: &'a Path) -> Result<Self, ImportError> {
        match File::options().write(true).create_new(true).mode(0o600).open(path) {
            Ok(file) => Ok(Self { path, file, is_kept: false }),
            Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => {
                Err(ImportError::Exists(path.into()))
            }
            Err(cause) => Err(ImportError::Write { path: path.into(), cause }),
        }
    }

    fn folder(&self) -> &Path {
        self.path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."))
    }

    fn sync(&self) -> io::Result<()> {
        self.file.sync_all()?;
        File::open(self.folder())?.sync_all()
    }
}

impl Drop for PasswordsOut<'_> {
    fn drop(&mut self) {
        if !self.is_kept {
            _ = fs::remove_file(self.path);
        }
    }
}
