use std::net::IpAddr;

use super::{Permission::*, Scope::*, *};
use crate::api;

const HERE: &str = "10.1.2.3";

fn acl(permission: Permission, deny: bool) -> Grant {
    Grant::new(permission, Topic, "a").into_acl(Acl { deny, host: None })
}

fn verdict(grants: &[Grant], operation: Permission, from: &str) -> Verdict {
    Wanted::new(operation, Topic, "a").judge(grants, from.parse::<IpAddr>().unwrap())
}

fn allowed(grants: &[Grant]) -> Vec<Permission> {
    Permission::ALL.into_iter().filter(|&it| verdict(grants, it, HERE) == Verdict::Allowed).collect()
}

#[test]
fn admin_includes_all_and_every_plain_grant_includes_describe() {
    let allowed = |held| allowed(&[Grant::new(held, Topic, "a")]);
    assert_eq!(allowed(Describe), [Describe, DescribeConfigs]);
    assert_eq!(allowed(Read), [Describe, Read, DescribeConfigs]);
    assert_eq!(allowed(Write), [Describe, Write, DescribeConfigs]);
    assert_eq!(allowed(Admin), Permission::ALL);
}

#[test]
fn an_acl_includes_only_what_it_does_in_kafka() {
    let allowed = |held| allowed(&[acl(held, false)]);
    for held in [Read, Write, Delete, Alter] {
        assert_eq!(allowed(held), [Describe, held]);
    }
    for held in [Describe, Create, DescribeConfigs, ClusterAction, IdempotentWrite] {
        assert_eq!(allowed(held), [held]);
    }
    assert_eq!(allowed(AlterConfigs), [DescribeConfigs, AlterConfigs]);
    assert_eq!(allowed(Admin), Permission::ALL);
}

#[test]
fn a_denial_beats_every_grant_and_implies_nothing() {
    let read = Grant::new(Read, Topic, "a");
    assert_eq!(allowed(&[read.clone(), acl(Read, true)]), [Describe, DescribeConfigs]);
    assert_eq!(allowed(&[acl(Describe, true), read.clone()]), [Read, DescribeConfigs]);
    assert_eq!(allowed(&[read, acl(Admin, true)]), []);
    assert!(!acl(Read, true).allows(Read, Topic, "a"));
}

#[test]
fn a_host_is_an_address_or_a_block_however_it_is_spelt() {
    let reaches = |host: &str, from| {
        let grant = acl(Read, false).into_acl(Acl { deny: false, host: Some(host.parse().unwrap()) });
        assert_eq!(grant.host().unwrap().to_string(), host);
        verdict(&[grant], Read, from) == Verdict::Allowed
    };
    assert!(reaches(HERE, HERE) && reaches(HERE, "::ffff:10.1.2.3") && !reaches(HERE, "10.1.2.30"));
    assert!(reaches("10.1.0.7/16", HERE) && !reaches("10.1.0.0/23", HERE) && !reaches("::/0", HERE));
    assert!(reaches("0:0:0:0:0:0:0:1", "::1") && reaches("2001:db8::/32", "2001:db8::5"));
    for host in ["::ffff:10.0.0.0/104", "", "localhost", "10.1.2.*", "10.0.0.0/33"] {
        assert!(host.parse::<Host>().is_err(), "{host}");
    }
}

#[test]
fn a_grant_reaches_no_further_than_its_name_and_its_scope() {
    let reach = |grant: Grant| ["a", "ab", "abc", "Ab"].map(|name| grant.allows(Read, Topic, name));
    assert_eq!(reach(Grant::new(Read, Topic, "ab")), [false, true, false, false]);
    assert_eq!(reach(Grant::for_prefix(Read, Topic, "ab")), [false, true, true, false]);
    assert_eq!(reach(Grant::for_prefix(Read, Topic, "")), [true; 4]);
    assert_eq!(reach(Grant::for_prefix(Admin, Group, "")), [false; 4]);
}

#[test]
fn a_grant_that_could_never_apply_is_refused() {
    let named = [(Topic, ""), (Group, ""), (Topic, "orders*"), (Group, "*"), (Cluster, "ours")];
    for (scope, name) in named {
        for permission in [Read, Delete] {
            let grant = Grant::new(permission, scope, name);
            assert!(Grant::try_from(api::Grant::from(&grant)).is_err(), "{grant}");
        }
    }
    assert!(Grant::try_from(api::Grant { name: "a".to_owned(), ..Default::default() }).is_err());
}

#[test]
fn a_release_without_acls_cannot_take_a_denial_for_a_grant() {
    let sent = api::Grant::from(&acl(Read, true));
    assert_eq!(Grant::try_from(sent.clone()).unwrap(), acl(Read, true));
    assert!(Grant::try_from(api::Grant { acl: None, ..sent }).is_err());
}

#[test]
fn a_password_is_not_shown_even_when_it_is_refused() {
    assert!(!format!("{:?}", Password::new("long enough")).contains("enough"));
    assert!(!Password::new("two\nlines").unwrap_err().message().contains("lines"));
}
