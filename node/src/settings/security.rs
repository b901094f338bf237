//! The settings that decide who can reach a node, and the rule that none is exposed by accident.

use std::path::{Path, PathBuf};

use rangelog_access::{KeySource, LoginSettings, NameRules};
use rangelog_frontends::http::Audience;
use rangelog_protocol::{Result, access::Password, address::is_loopback};

use super::{Settings, invalid};

/// Who may use a node, and how its connections are protected. The default is for loopback: anyone, in the clear.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Security {
    /// Whether clients must log in.
    pub auth: bool,
    /// The file with the first administrator's password.
    pub admin_password_file: Option<PathBuf>,
    /// That password itself. It has no key, so that it is never in a command line; the file beats it.
    pub(crate) admin_password: Option<Password>,
    /// The certificate of the gRPC, Kafka and HTTP listeners.
    pub tls_cert: Option<PathBuf>,
    /// Its private key.
    pub tls_key: Option<PathBuf>,
    /// The authority that signs the certificates with which clients log in.
    pub tls_client_ca: Option<PathBuf>,
    /// The names of certificates, the provider of tokens, and how long a login lasts.
    pub logins: LoginSettings,
    /// The authority that signs nodes' certificates. With it, nodes use mutual TLS.
    pub tls_peer_ca: Option<PathBuf>,
    /// The certificate that is shown to other nodes, if it is not `tls_cert`.
    pub tls_peer_cert: Option<PathBuf>,
    /// Its private key.
    pub tls_peer_key: Option<PathBuf>,
    /// Whether nodes without TLS are still talked to, while a running cluster takes it up.
    pub tls_peer_optional: bool,
    /// Whether the node may listen beyond loopback without those protections.
    pub insecure: bool,
}

impl Security {
    /// The certificate and the key for clients.
    pub(crate) fn identity(&self) -> Option<(&Path, &Path)> {
        self.tls_cert.as_deref().zip(self.tls_key.as_deref())
    }

    /// The certificate and the key for other nodes.
    pub(crate) fn peer_identity(&self) -> Option<(&Path, &Path)> {
        self.tls_peer_cert.as_deref().zip(self.tls_peer_key.as_deref()).or(self.identity())
    }

    pub(crate) fn audience(&self) -> Audience {
        match (self.auth, self.insecure) {
            (true, _) => Audience::Users,
            (false, true) => Audience::Anyone,
            (false, false) => Audience::ThisMachine,
        }
    }

    /// A setting that would have no effect is refused, since whoever gave it believes in a protection that is not there.
    fn check(&self) -> Result<()> {
        let has_password = self.admin_password_file.is_some() || self.admin_password.is_some();
        let tokens = &self.logins.tokens;
        let describes_tokens = !tokens.issuer.is_empty() || !tokens.audiences.is_empty() || tokens.authority.is_some();
        let faults = [
            (
                has_password && !self.auth,
                "an administrator's password is given, but nobody would be asked for it; add --auth, or leave it out",
            ),
            (
                (self.tls_client_ca.is_some() || tokens.keys.is_some()) && !self.auth,
                "--tls-client-ca and --oauth-jwks are for logins, but nobody would be asked for one; add --auth",
            ),
            (
                self.tls_client_ca.is_some() && self.tls_cert.is_none(),
                "--tls-client-ca needs TLS; add --tls-cert and --tls-key",
            ),
            (
                self.logins.certificate_names.to_string() != NameRules::default().to_string()
                    && self.tls_client_ca.is_none(),
                "--tls-client-names is used only with --tls-client-ca; add that",
            ),
            (
                describes_tokens && tokens.keys.is_none(),
                "the other --oauth flags are used only with --oauth-jwks; add that",
            ),
            (
                tokens.keys.is_some() && (tokens.issuer.is_empty() || tokens.audiences.is_empty()),
                "--oauth-jwks needs --oauth-issuer and --oauth-audience, or a token for any other service would be a login",
            ),
            (tokens.name_claim.is_empty(), "--oauth-name-claim is empty; name a claim, such as sub"),
            (
                tokens.keys.as_ref().is_some_and(KeySource::is_exposed) && !self.insecure,
                "--oauth-jwks is fetched in the clear, so a stranger could swap the keys and log in as anyone; \
                 use https, or on a network that you trust, add --insecure",
            ),
            (self.tls_cert.is_some() != self.tls_key.is_some(), "--tls-cert and --tls-key go together; give both"),
            (
                self.tls_peer_cert.is_some() != self.tls_peer_key.is_some(),
                "--tls-peer-cert and --tls-peer-key go together; give both",
            ),
            (
                self.tls_peer_cert.is_some() && self.tls_peer_ca.is_none(),
                "--tls-peer-cert is used only with --tls-peer-ca; add that",
            ),
            (
                self.tls_peer_optional && self.tls_peer_ca.is_none(),
                "--tls-peer-optional is used only with --tls-peer-ca; add that",
            ),
            (
                self.tls_peer_ca.is_some() && self.peer_identity().is_none(),
                "--tls-peer-ca needs a certificate for this node; add --tls-cert and --tls-key",
            ),
        ];
        faults.into_iter().find(|(is_at_fault, _)| *is_at_fault).map_or(Ok(()), |(_, why)| Err(invalid(why)))
    }
}

impl Settings {
    pub(super) fn check_security(&self) -> Result<()> {
        let security = &self.security;
        security.check()?;
        let exposed = |address: &String, remedy: &str| {
            invalid(format!(
                "{address} is not a loopback address, so strangers could read and change all data; \
                 secure it with {remedy}, or on a network that you trust, add --insecure"
            ))
        };
        let mut for_clients = [&self.listen].into_iter().chain(&self.http_listen).chain(self.kafka_listen.values());
        match for_clients.find(|address| !is_loopback(address)) {
            _ if security.insecure => Ok(()),
            Some(address) if !security.auth || security.identity().is_none() => {
                Err(exposed(address, "--auth, --tls-cert and --tls-key"))
            }
            _ if !is_loopback(&self.peer_listen) && security.tls_peer_ca.is_none() => {
                Err(exposed(&self.peer_listen, "--tls-peer-ca"))
            }
            _ if !is_loopback(&self.peer_listen) && security.tls_peer_optional => {
                Err(exposed(&self.peer_listen, "--tls-peer-ca and no --tls-peer-optional"))
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(assignments: &str) -> Result<(), String> {
        let mut settings = Settings::default();
        assignments.split(' ').filter_map(|it| it.split_once('=')).for_each(|(key, it)| settings.set(key, it).unwrap());
        settings.check_security().map_err(|error| error.to_string())
    }

    #[test]
    fn no_listener_leaves_loopback_unprotected_unless_that_is_asked_for() {
        let protections = ["auth=true", "tls_cert=c tls_key=k", "tls_peer_ca=a tls_peer_cert=c tls_peer_key=k"];
        for (key, needed) in
            [("listen", 0b011), ("http_listen", 0b011), ("kafka_listen", 0b011), ("peer_listen", 0b100)]
        {
            for given in 0..8 {
                let chosen =
                    Vec::from_iter((0..3).filter(|bit| given >> bit & 1 == 1).map(|bit| protections[bit])).join(" ");
                for host in ["0.0.0.0", "[::]", "10.0.0.1", "node1"] {
                    let exposed = format!("{key}={host}:1 {chosen}");
                    assert_eq!(check(&exposed).is_ok(), given & needed == needed, "{exposed}");
                    assert_eq!(check(&format!("{exposed} insecure=true")), Ok(()));
                }
            }
            for host in ["127.0.0.2", "[::1]", "localhost"] {
                assert_eq!(check(&format!("{key}={host}:1")), Ok(()));
            }
        }
    }

    #[test]
    fn optional_tls_between_peers_counts_as_none() {
        let optional = "peer_listen=10.0.0.1:1 tls_peer_ca=a tls_peer_cert=c tls_peer_key=k tls_peer_optional=true";
        assert!(check(optional).unwrap_err().contains("no --tls-peer-optional"));
        assert_eq!(check(&format!("{optional} insecure=true")), Ok(()));
        assert!(check("tls_peer_optional=true").is_err());
    }

    #[test]
    fn a_login_by_certificate_or_token_needs_all_of_its_settings() {
        for whole in [
            "auth=true tls_cert=c tls_key=k tls_client_ca=a tls_client_names=CN",
            "auth=true oauth_jwks=https://idp/keys oauth_issuer=idp oauth_audience=log",
            "auth=true oauth_jwks=http://idp/keys oauth_issuer=idp oauth_audience=log insecure=true",
        ] {
            assert_eq!(check(whole), Ok(()));
            for needed in whole.split(' ').filter(|it| !it.starts_with("tls_client_names")) {
                assert!(check(&whole.replace(needed, "")).is_err(), "{whole} without {needed}");
            }
        }
    }

    #[test]
    fn half_of_a_protection_is_refused() {
        for half in
            ["admin_password_file=p", "tls_cert=c", "tls_key=k", "tls_peer_ca=a", "tls_peer_cert=c tls_peer_key=k"]
        {
            assert!(check(half).is_err(), "{half}");
        }
    }
}
