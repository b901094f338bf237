use std::net::Ipv4Addr;

use rangelog_peer::messages::control::{self as stored, Flag, ScramKeys};
use rangelog_protocol::access::{Acl, Grant, Permission, Scope};

use super::*;

fn command(name: &str, change: Change) -> UserCommand {
    UserCommand { name: name.to_owned(), change: Some(change), decoy_key: name.to_owned().into(), ..Default::default() }
}

/// Whatever a change makes must also outlive a snapshot.
fn change(metadata: &mut Metadata, name: &str, change: Change) -> Result<(), ErrorKind> {
    let outcome = metadata.change_user(&command(name, change)).map_err(|it| it.kind());
    assert_eq!(Metadata::from_stored(metadata.to_stored()).unwrap().users, metadata.users);
    outcome
}

fn secret(salt: &'static str, password: &'static str) -> Secret {
    let keys = Some(ScramKeys { stored_key: password.into(), ..Default::default() });
    Secret { salt: salt.into(), iterations: 4096, sha256: keys.clone(), sha512: keys }
}

fn credential(hash: Hash, salt: &'static str) -> Change {
    Change::SetCredential(Credential::of_secret(secret(salt, "scram")).remove(hash as usize - 1).into())
}

/// Those that work, for each mechanism in turn.
fn passwords(metadata: &Metadata, name: &str) -> Vec<String> {
    let keys = metadata.user(name).unwrap().credentials.iter().flat_map(Credential::valid_keys);
    keys.map(|it| String::from_utf8_lossy(&it.stored_key).into_owned()).collect()
}

fn reading(topics: &[&str], acl: Option<Acl>) -> stored::Grants {
    let grants = topics.iter().map(|&name| Grant::new(Permission::Read, Scope::Topic, name));
    let grants = grants.map(|grant| acl.iter().cloned().fold(grant, Grant::into_acl));
    stored::Grants { grants: grants.map(|grant| (&grant).into()).collect() }
}

fn may_read(metadata: &Metadata, name: &str, topic: &str) -> bool {
    let wanted = Wanted::new(Permission::Read, Scope::Topic, topic);
    metadata.judge(name, Ipv4Addr::LOCALHOST.into(), wanted) == Verdict::Allowed
}

#[test]
fn the_first_administrator_is_made_once_and_the_last_one_stays() {
    let mut metadata = Metadata::default();
    for password in ["first", "second"] {
        assert_eq!(change(&mut metadata, "admin", Change::AddFirstAdministrator(secret("salt", password))), Ok(()));
    }
    assert_eq!(passwords(&metadata, "admin"), ["first", "first"]);
    change(&mut metadata, "CN=operator", Change::AddWithoutPassword(true)).unwrap();
    assert_eq!(change(&mut metadata, "admin", Change::Delete(Flag {})), Err(ErrorKind::Conflict));
    change(&mut metadata, "admin", Change::DeleteCredential(Hash::Sha256 as i32)).unwrap();
    assert_eq!(change(&mut metadata, "admin", Change::DeleteCredential(Hash::Sha512 as i32)), Err(ErrorKind::Conflict));

    change(&mut metadata, "heir", Change::AddAdministrator(secret("salt", "heir"))).unwrap();
    change(&mut metadata, "admin", Change::Delete(Flag {})).unwrap();
    change(&mut metadata, "admin", Change::AddFirstAdministrator(secret("salt", "restart"))).unwrap();
    assert_eq!(metadata.user("admin"), None);
    assert_eq!(Metadata::from_stored(metadata.to_stored()).unwrap().decoy_key(), b"admin");
}

#[test]
fn a_rotation_keeps_the_old_password_until_it_is_retired_or_replaced() {
    let rotate = |salt, password| {
        let credentials = Credential::of_secret(secret(salt, password)).into_iter().map(Into::into).collect();
        Change::Rotate(stored::Credentials { credentials })
    };
    let mut metadata = Metadata::default();
    change(&mut metadata, "app", Change::Add(secret("salt", "first"))).unwrap();
    for refused in [Change::RetireSecret(Flag {}), rotate("salt", "first"), rotate("other salt", "second")] {
        assert_eq!(change(&mut metadata, "app", refused), Err(ErrorKind::Conflict));
    }

    for _retry in 0..2 {
        change(&mut metadata, "app", rotate("salt", "second")).unwrap();
    }
    assert_eq!(change(&mut metadata, "app", rotate("salt", "third")), Err(ErrorKind::Conflict));
    assert_eq!(passwords(&metadata, "app"), ["second", "first", "second", "first"]);

    change(&mut metadata, "app", Change::RetireSecret(Flag {})).unwrap();
    assert_eq!(passwords(&metadata, "app"), ["second", "second"]);
    change(&mut metadata, "app", rotate("salt", "third")).unwrap();
    change(&mut metadata, "app", credential(Hash::Sha256, "its own salt")).unwrap();
    assert_eq!(passwords(&metadata, "app"), ["scram", "third", "second"]);
    change(&mut metadata, "app", Change::SetSecret(secret("new salt", "fourth"))).unwrap();
    assert_eq!(passwords(&metadata, "app"), ["fourth", "fourth"]);
}

#[test]
fn grants_are_revoked_all_or_none_and_with_the_acls_that_read_the_same() {
    let mut metadata = Metadata::default();
    change(&mut metadata, "app", Change::Add(secret("salt", "first"))).unwrap();
    change(&mut metadata, "app", Change::Grant(reading(&["a", "b"], None))).unwrap();
    change(&mut metadata, "app", Change::CreateAcls(reading(&["a", "d"], Some(Acl::default())))).unwrap();
    let before = metadata.clone();
    assert_eq!(change(&mut metadata, "app", Change::Revoke(reading(&["a", "c"], None))), Err(ErrorKind::Conflict));
    assert!(!metadata.has_changed_users(&before));

    change(&mut metadata, "app", Change::Revoke(reading(&["a", "d"], None))).unwrap();
    assert!(metadata.has_changed_users(&before));
    assert_eq!(["a", "b", "d"].map(|topic| may_read(&metadata, "app", topic)), [false, true, false]);
}

#[test]
fn a_user_that_nobody_added_goes_with_its_last_acl_or_credential() {
    let acls = || reading(&["a"], Some(Acl::default()));
    let mut metadata = Metadata::default();
    assert_eq!(change(&mut metadata, "app", Change::Grant(acls())), Err(ErrorKind::UnknownUser));
    change(&mut metadata, "app", Change::CreateAcls(acls())).unwrap();
    change(&mut metadata, "app", credential(Hash::Sha512, "salt")).unwrap();
    assert_eq!(change(&mut metadata, "app", Change::Add(secret("salt", "first"))), Err(ErrorKind::Conflict));
    change(&mut metadata, "app", Change::DeleteCredential(Hash::Sha512 as i32)).unwrap();

    let mut adopted = metadata.clone();
    change(&mut adopted, "app", Change::AddWithoutPassword(false)).unwrap();
    assert!(may_read(&adopted, "app", "a"));
    for metadata in [&mut metadata, &mut adopted] {
        change(metadata, "app", Change::DeleteAcls(acls())).unwrap();
    }
    assert_eq!([metadata.users().count(), adopted.users().count()], [0, 1]);
}

#[test]
fn the_grants_of_everyone_count_for_any_name_and_deny_all_but_administrators() {
    let mut metadata = Metadata::default();
    change(&mut metadata, "admin", Change::AddAdministrator(secret("salt", "first"))).unwrap();
    change(&mut metadata, "app", Change::CreateAcls(reading(&["secret"], Some(Acl::default())))).unwrap();
    change(&mut metadata, EVERYONE, Change::Grant(reading(&["news"], None))).unwrap();
    change(&mut metadata, EVERYONE, Change::Grant(reading(&["secret"], Some(Acl { deny: true, host: None })))).unwrap();
    assert_eq!(["admin", "app", "nobody"].map(|name| may_read(&metadata, name, "news")), [true; 3]);
    assert_eq!(["admin", "app", "nobody"].map(|name| may_read(&metadata, name, "secret")), [true, false, false]);

    for refused in [Change::AddWithoutPassword(true), credential(Hash::Sha256, "salt")] {
        assert_eq!(change(&mut metadata, EVERYONE, refused), Err(ErrorKind::InvalidArgument));
    }
}

#[test]
fn what_level_one_can_say_is_stored_as_it_stores_it_and_all_else_needs_level_two() {
    let old = [Change::Add(secret("salt", "first")), Change::Grant(reading(&["a"], None))];
    let mut metadata = Metadata::default();
    for old in old {
        assert_eq!(level_of_user(&command("app", old.clone())), FormatLevel::ONE);
        assert_eq!(level_of_user(&command("CN=app", old.clone())), FormatLevel::TWO);
        change(&mut metadata, "app", old).unwrap();
    }
    let grants = vec![stored::Grant { permission: 2, scope: 1, name: "a".to_owned(), ..Default::default() }];
    let secret = Some(secret("salt", "first"));
    assert_eq!(
        metadata.to_stored().users,
        [stored::User { name: "app".to_owned(), secret, grants, ..Default::default() }]
    );
    assert_eq!(level_of_user(&command("app", Change::Grant(reading(&["a"], Some(Acl::default()))))), FormatLevel::TWO);
}

fn with_two_administrators() -> Metadata {
    let mut metadata = Metadata::default();
    for name in ["admin", "ops"] {
        change(&mut metadata, name, Change::AddAdministrator(secret("salt", "first"))).unwrap();
    }
    metadata
}

#[test]
fn a_change_that_was_allowed_for_an_ordinary_user_does_not_reach_one_that_has_become_an_administrator() {
    let mut metadata = with_two_administrators();
    change(&mut metadata, "shop", Change::Add(secret("salt", "first"))).unwrap();
    for late in [Change::SetSecret(secret("salt", "mine")), credential(Hash::Sha256, "other"), Change::Delete(Flag {})]
    {
        let outcomes = ["ops", "shop"].map(|name| {
            let command = UserCommand { spares_administrators: true, ..command(name, late.clone()) };
            metadata.change_user(&command).map_err(|it| it.kind())
        });
        assert_eq!(outcomes, [Err(ErrorKind::PermissionDenied), Ok(())], "{late:?}");
    }
}

#[test]
fn an_administrator_is_not_opened_to_tokens_by_the_deletion_of_its_credentials() {
    let mut metadata = with_two_administrators();
    let delete = |hash: Hash| change(&mut metadata, "ops", Change::DeleteCredential(hash as i32));
    assert_eq!([Hash::Sha256, Hash::Sha512].map(delete), [Ok(()), Err(ErrorKind::Conflict)]);
}
