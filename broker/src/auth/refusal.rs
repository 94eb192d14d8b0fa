//! What a client is told when its login is refused.

use keelmq_protocol::{Reason, Violation};

pub const WRONG_PASSWORD: Violation =
    Violation::new(Reason::BadUserNameOrPassword, "the user name or the password is wrong");

pub const FOREIGN_PAGE: Violation = not_authorized(
    "a web page needs a password or a token, unless the listener's origins name its site",
);

pub const NOT_ANONYMOUS: Violation =
    not_authorized("this listener needs a login (auth.allow_anonymous is false)");

pub const fn not_authorized(detail: &'static str) -> Violation {
    Violation::new(Reason::NotAuthorized, detail)
}
