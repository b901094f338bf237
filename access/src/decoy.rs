//! Credentials for names that have none, so that a login does not tell a stranger who exists.
//!
//! SCRAM shows anyone a user's salt and iterations, and each tool that makes credentials has its own habits in those.
//! So a decoy imitates one of the cluster's users. Promise: it is the same on every node and after a restart.

use rangelog_cluster::{Credential, Hash};

/// The alphabets that tools draw salts from, the smallest first. Any other salt is taken for random bytes.
const ALPHABETS: [&[u8]; 4] = [
    b"0123456789abcdef",
    b"0123456789abcdefghijklmnopqrstuvwxyz",
    b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ",
    b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ+/",
];

/// The credentials that `name` seems to have, if any of `users` has some. Their keys are empty, and so match nothing.
pub(crate) fn decoy(key: &[u8], name: &str, users: &[&[Credential]]) -> Vec<Credential> {
    let seed = number(Hash::Sha256.sign(key, name.as_bytes()).as_ref());
    // Each name ranks the users in an order of its own, so that a new user changes the model of few names.
    let rank = |first: &Credential| (seed ^ number(&first.keys.stored_key)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let ranked = users.iter().filter_map(|&credentials| Some((rank(credentials.first()?), credentials)));
    let Some((_, model)) = ranked.min_by_key(|&(rank, _)| rank) else { return Vec::new() };
    let imitate = |real: &Credential| {
        // Some tools give all their users one salt, and a salt of its own would then give a decoy away.
        let is_common = users.iter().filter(|user| user.iter().any(|it| it.salt == real.salt)).count() > 1;
        let stream = u8::from(real.salt != model[0].salt);
        let salt = if is_common { real.salt.clone() } else { salt_like(&real.salt, key, name, stream).into() };
        Credential { salt, keys: Default::default(), old_keys: None, ..*real }
    };
    model.iter().map(imitate).collect()
}

fn salt_like(real: &[u8], key: &[u8], name: &str, stream: u8) -> Vec<u8> {
    // The first block is the salt that earlier releases give, so that an upgrade does not show who exists either. The
    // others take the other hash, so that none of them is the first block of some other name.
    let block = |number: u8| match (stream, number) {
        (0, 0) => Hash::Sha256.sign(key, name.as_bytes()).as_ref().to_vec(),
        _ => Hash::Sha512.sign(key, &[&[stream, number], name.as_bytes()].concat()).as_ref().to_vec(),
    };
    let mut salt = Vec::from_iter((0..u8::MAX).flat_map(block).take(real.len()));
    if let Some(alphabet) = ALPHABETS.iter().find(|alphabet| real.iter().all(|byte| alphabet.contains(byte))) {
        salt.iter_mut().for_each(|byte| *byte = alphabet[usize::from(*byte) % alphabet.len()]);
        // Java's salts are numbers written out, so their first digit is far from random.
        salt[0] = real[0];
    }
    salt
}

fn number(bytes: &[u8]) -> u64 {
    bytes.first_chunk().copied().map_or(0, u64::from_be_bytes)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::secret;

    fn made(salt: &[u8], iterations: u32, password: u8) -> Vec<Credential> {
        vec![Credential::from_salted(Hash::Sha512, salt, iterations, &[password; 64]).unwrap()]
    }

    fn decoys(users: &[&[Credential]]) -> Vec<Vec<Credential>> {
        (0..200).map(|name| decoy(b"key", &name.to_string(), users)).collect()
    }

    #[test]
    fn decoys_look_like_each_kind_of_user_and_have_salts_of_their_own() {
        let ours = Credential::of_secret(secret::fresh(b"pencil"));
        let javas = made(b"1q0zj5k3v8m2x7c4b9n6h1g5fd", 4096, 1);
        let decoys = decoys(&[&ours, &[], &javas]);
        let shape = |it: &[Credential]| {
            let is_text = it[0].salt.iter().all(u8::is_ascii_alphanumeric);
            (it.len(), it[0].iterations, it[0].salt.len(), is_text, it[0].salt == it[it.len() - 1].salt)
        };
        assert_eq!(BTreeSet::from_iter(decoys.iter().map(|it| shape(it))), [shape(&ours), shape(&javas)].into());
        assert_eq!(BTreeSet::from_iter(decoys.iter().map(|it| &it[0].salt)).len(), decoys.len());
        assert!(decoys.iter().all(|it| it[0].keys == Default::default()));
    }

    #[test]
    fn a_salt_that_users_share_is_a_decoys_too() {
        let users = [1, 2].map(|password| made(b"the one salt", 4096, password));
        assert!(decoys(&[&users[0], &users[1]]).iter().all(|it| it[0].salt == users[0][0].salt));
    }

    #[test]
    fn a_new_user_of_the_same_kind_changes_no_decoy() {
        let users = [1, 2].map(|it| made(&[0x80 + it; 24], 8192, it));
        assert!(decoys(&[&users[0]]) == decoys(&[&users[0], &users[1]]));
    }
}
