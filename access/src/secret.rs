//! Makes the credentials of a password, and checks one that is sent as it is.

use rangelog_cluster::{Credential, Hash};
use rangelog_peer::messages::control::{ScramKeys, Secret};
use subtle::ConstantTimeEq;

/// A SCRAM client does this work at every login, and Kafka's refuse fewer than 4,096 rounds. Each credential stores its
/// count, so a later release may raise it.
const ITERATIONS: u32 = 8192;
const SALT_BYTES: usize = 24;

/// The secret of a new password.
pub(crate) fn fresh(password: &[u8]) -> Secret {
    let salt = unpredictable();
    let [sha256, sha512] = Hash::ALL.map(|hash| Some(hash.derive(password, &salt, ITERATIONS)));
    Secret { salt: salt.to_vec().into(), iterations: ITERATIONS, sha256, sha512 }
}

/// The credential of a password that is to work beside `present`, and so must share its salt.
pub(crate) fn beside(present: &Credential, password: &[u8]) -> Credential {
    let keys = present.hash.derive(password, &present.salt, present.iterations);
    Credential { keys, old_keys: None, ..present.clone() }
}

/// The keys among a user's that `password` is for. Each mechanism may have a password of its own, and any will do.
pub(crate) fn matching(credentials: &[Credential], password: &[u8]) -> Option<ScramKeys> {
    credentials.iter().find_map(|credential| {
        let derived = beside(credential, password).keys.stored_key;
        credential.valid_keys().find(|keys| derived.ct_eq(&keys.stored_key).into()).cloned()
    })
}

/// From the operating system, and not from the runtime, whose numbers a simulation seeds and clients get to see.
pub(crate) fn unpredictable() -> [u8; SALT_BYTES] {
    ring::rand::generate(&ring::rand::SystemRandom::new()).expect("the system has random numbers").expose()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::decoy::decoy;

    #[test]
    fn only_its_own_password_matches_a_credential_and_none_a_decoy() {
        let [first, again] = [b"pencil"; 2].map(|password| Credential::of_secret(fresh(password)));
        assert!(matching(&first, b"pencil").is_some() && matching(&first, b"Pencil").is_none());
        assert_ne!(first[0].keys, again[0].keys);
        assert_eq!(matching(&decoy(b"key", "nobody", &[&first]), b"pencil"), None);

        let mixed = [first[0].clone(), beside(&again[1], b"crayon")];
        assert_eq!(matching(&mixed, b"crayon"), Some(mixed[1].keys.clone()));
    }
}
