//! What a client's certificate says of it.

/// The names in a client certificate that has been verified.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Certificate {
    pub common_name: Option<String>,
    /// DNS names, URIs and email addresses, in the certificate's order.
    pub alt_names: Vec<String>,
}
