//! Clusters with logins and TLS, and the authorities that sign their certificates.

use std::{fs, path::PathBuf, process::Command};

use rangelog_client::Client;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, KeyUsagePurpose};
use tempfile::TempDir;

use super::{Cluster, Output, PATIENCE, Process};

/// A folder with `ca.pem`, and a `node.pem` and `node.key` for 127.0.0.1 that it has signed.
pub struct Authority(TempDir);

impl Authority {
    pub fn new(name: &str) -> Self {
        let mut own = CertificateParams::default();
        own.distinguished_name.push(DnType::CommonName, name);
        own.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        own.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let issuer = CertifiedIssuer::self_signed(own, KeyPair::generate().unwrap()).unwrap();

        let mut node = CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
        let key = KeyPair::generate().unwrap();
        node.use_authority_key_identifier_extension = true;
        let authority = Self(TempDir::new().unwrap());
        let node = node.signed_by(&key, &issuer).unwrap();
        for (file, text) in [("ca.pem", issuer.pem()), ("node.pem", node.pem()), ("node.key", key.serialize_pem())] {
            fs::write(authority.path(file), text).unwrap();
        }
        authority
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    /// What makes a node use these files on every listener.
    pub fn flags(&self) -> String {
        let folder = self.0.path().display();
        format!("--tls-cert {folder}/node.pem --tls-key {folder}/node.key --tls-peer-ca {folder}/ca.pem")
    }
}

/// Every user has this password in the tests.
pub fn password_of(user: &str) -> String {
    format!("{user}'s pässword:1")
}

pub struct Secured {
    pub cluster: Cluster,
    pub authority: Authority,
}

impl Secured {
    /// Ready nodes that log as `RANGELOG_LOG=log` says. Only the first knows the administrator's password.
    pub fn start(nodes: u32, log: &str) -> Self {
        let authority = Authority::new("the cluster's");
        let calm = "--set group.initial_rebalance_delay=0ms --set liveness.timeout=1m";
        let mut cluster = Cluster::plan(nodes).with(&format!("--auth {} {calm}", authority.flags()));
        for node in 1..=nodes {
            let mut command = cluster.command(node);
            let password = (node == 1).then(|| password_of("admin"));
            command.env("RANGELOG_LOG", log).env("RANGELOG_ADMIN_PASSWORD", password.unwrap_or_default());
            cluster.spawn_with(node, &mut command);
        }
        (1..=nodes).for_each(|node| drop(cluster.process(node).wait_for_line("is ready")));
        Self { cluster, authority }
    }

    /// A client command that `user` makes through one node.
    pub fn command(&self, user: &str, node: u32, args: &str) -> Command {
        let mut command = self.cluster.via(node).command(args);
        command.env("RANGELOG_USER", user).env("RANGELOG_PASSWORD", password_of(user));
        command.env("RANGELOG_TLS_CA", self.authority.path("ca.pem"));
        command
    }

    /// Runs a command through node 1.
    pub fn feed(&self, user: &str, args: &str, input: &str) -> Output {
        Process::run(&mut self.command(user, 1, args), input)
    }

    #[track_caller]
    pub fn administer(&self, args: &str) -> String {
        self.feed("admin", args, "").success()
    }

    #[track_caller]
    pub fn add_user(&self, user: &str, grants: &str) {
        self.feed("admin", &format!("user add {user}"), &password_of(user)).success();
        self.administer(&format!("acl grant {user} {grants}"));
    }

    pub fn client(&self, user: &str, node: u32) -> Client {
        let builder = Client::builder([self.cluster.via(node).servers]).timeout(PATIENCE);
        let authority = fs::read(self.authority.path("ca.pem")).unwrap();
        builder.tls(authority).credentials(user, &password_of(user)).build().unwrap()
    }
}
