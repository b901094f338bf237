//! Who a client is, and what it may do. Every frontend asks here, and none decides for itself.
//!
//! The [`Authenticator`] turns credentials into a [`Principal`], which is asked before each operation. A principal
//! remembers no answer: it looks at the newest metadata every time, so a revocation holds as soon as this node has
//! applied it.

mod accounts;
mod acls;
mod audit;
mod authenticator;
mod backup;
mod certificate;
mod decoy;
mod login_delays;
mod need;
mod principal;
mod quota;
mod realm;
mod scram;
mod secret;
mod throttling;
mod token;
mod users;

pub use accounts::Throttled;
pub use acls::{ByUser, CredentialChange};
pub use authenticator::{Authenticator, LoginSettings, Logins, Policy};
pub use certificate::NameRules;
pub use need::Need;
pub use principal::Principal;
pub use rangelog_cluster::Hash;
pub use rangelog_protocol::access::AUDIT_TARGET;
pub use scram::Challenge;
pub use throttling::{ReadTurn, Reservation};
pub use token::{KeySource, TokenSettings};
