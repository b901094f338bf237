//! Saving and restoring users. What is kept of a password is written as a verifier of RFC 5803.

use base64::{Engine, prelude::BASE64_STANDARD};
use rangelog_cluster::{Credential, Hash, User};
use rangelog_peer::messages::control::{ScramKeys, user_command::Change};
use rangelog_protocol::{ErrorKind, Result, access::Grant, api::SavedUser};

use crate::{Need, Principal};

impl Principal {
    /// Every user. Passwords can be guessed from their verifiers, so this is for administrators, and is audited.
    pub async fn save_users(&self) -> Result<Vec<SavedUser>> {
        let metadata =
            self.change(Need::Administrator, "save all users".to_owned(), self.realm().cluster.refresh()).await?;
        let saved = metadata.users().map(|user| SavedUser {
            user: user.name.clone(),
            administrator: user.is_administrator,
            implicit: user.is_implicit,
            verifiers: user.credentials.iter().flat_map(verifiers).collect(),
            grants: user.grants.iter().map(Into::into).collect(),
        });
        Ok(saved.collect())
    }

    /// Makes a user as it was saved. One who exists keeps its password and its role, and gains the grants.
    pub async fn restore_user(&self, saved: SavedUser) -> Result<()> {
        let SavedUser { user: name, administrator, implicit, verifiers, grants } = saved;
        let role = if administrator { "administrator" } else { "user" };
        let what = format!("restore {role} {name:?} with {} grants", grants.len());
        let restoring = async {
            let user = User {
                name: name.clone(),
                is_administrator: administrator,
                is_implicit: implicit && !administrator,
                credentials: credentials(&verifiers)?,
                grants: grants.into_iter().map(Grant::try_from).collect::<Result<_>>()?,
            };
            self.realm().change_user(&name, Change::Restore(user.to_stored()), false).await
        };
        self.change(Need::Administrator, what, restoring).await
    }
}

fn verifiers(credential: &Credential) -> impl Iterator<Item = String> {
    credential.valid_keys().map(|keys| {
        let [salt, stored, server] =
            [&credential.salt, &keys.stored_key, &keys.server_key].map(|it| BASE64_STANDARD.encode(it));
        format!("{}${}:{salt}${stored}:{server}", credential.hash, credential.iterations)
    })
}

fn credentials(verifiers: &[String]) -> Result<Vec<Credential>> {
    let malformed = || ErrorKind::InvalidArgument.error("a verifier is not as it was saved");
    let mut all = Vec::<Credential>::new();
    for verifier in verifiers {
        let next = parse(verifier).ok_or_else(malformed)??;
        match all.iter_mut().find(|it| it.hash == next.hash) {
            None => all.push(next),
            Some(it) if (&it.salt, it.iterations, &it.old_keys) == (&next.salt, next.iterations, &None) => {
                it.old_keys = Some(next.keys)
            }
            Some(_) => return Err(malformed()),
        }
    }
    all.sort_by_key(|credential| credential.hash);
    Ok(all)
}

fn parse(verifier: &str) -> Option<Result<Credential>> {
    let [mechanism, iterations, salt, stored, server] = Vec::from_iter(verifier.split(['$', ':']))[..] else {
        return None;
    };
    let hash = Hash::ALL.into_iter().find(|hash| hash.to_string() == mechanism)?;
    let [salt, stored, server] = [salt, stored, server].map(|text| BASE64_STANDARD.decode(text).ok());
    let keys = ScramKeys { stored_key: stored?.into(), server_key: server?.into() };
    Some(Credential::from_keys(hash, &salt?, iterations.parse().ok()?, keys))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_passwords_of_a_rotation_come_back_and_a_changed_verifier_is_refused() {
        let keys = |password: &[u8]| Hash::Sha512.derive(password, b"salt", 4096);
        let rotated = Credential::from_keys(Hash::Sha512, b"salt", 4096, keys(b"new")).unwrap();
        let rotated = Credential { old_keys: Some(keys(b"old")), ..rotated };
        let saved = Vec::from_iter(verifiers(&rotated));
        assert_eq!(credentials(&saved), Ok(vec![rotated]));
        for (from, to) in [("$4096:", "$1:"), ("SHA-512", "SHA-256"), (":", "")] {
            assert!(credentials(&[saved[0].replace(from, to)]).is_err(), "{from}");
        }
    }
}
