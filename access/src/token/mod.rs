//! OAuth's access tokens, as signed JWTs. A node checks them itself, and asks the provider only for its public keys.

mod claims;
mod keyring;
mod keys;
mod source;

use std::{path::PathBuf, sync::Arc, time::Duration};

use jsonwebtoken::{AlgorithmFamily, Header};
use rangelog_protocol::{Error, ErrorKind, Result};
use rangelog_runtime::Runtime;
use tokio::sync::Semaphore;

pub(crate) use self::claims::Bearer;
pub use self::source::KeySource;
use self::{keyring::Keyring, source::Reader};

/// A token must fit, with the rest of a login, in the 16 KiB that a stranger may send.
const MAX_TOKEN_BYTES: usize = 12 << 10;
/// Strangers can ask for signatures to be checked, and must not be able to take every core with that.
const CHECKS_AT_ONCE: usize = 1;
/// How often a file of keys is read, which is as often as the node's certificates are.
const FILE_INTERVAL: Duration = Duration::from_secs(1);

/// Whose tokens are logins.
#[derive(Clone, Debug)]
pub struct TokenSettings {
    /// Where the provider's keys are. Without them, no token is a login.
    pub keys: Option<KeySource>,
    /// The authorities for the certificate of their URL, in place of the system's.
    pub authority: Option<PathBuf>,
    /// How often their URL is read.
    pub refresh_interval: Duration,
    /// What a token's `iss` must be.
    pub issuer: String,
    /// Its `aud` must have one of these.
    pub audiences: Vec<String>,
    /// The claim with the user's name.
    pub name_claim: String,
}

impl Default for TokenSettings {
    fn default() -> Self {
        Self {
            keys: None,
            authority: None,
            refresh_interval: Duration::from_secs(300),
            issuer: String::new(),
            audiences: Vec::new(),
            name_claim: "sub".to_owned(),
        }
    }
}

pub(crate) struct Tokens {
    runtime: Runtime,
    settings: TokenSettings,
    keyring: Arc<Keyring>,
    checking: Arc<Semaphore>,
}

impl Tokens {
    /// Reads the keys, if the settings name any, and follows them until the runtime stops.
    pub async fn start(runtime: &Runtime, settings: TokenSettings) -> Result<Option<Self>> {
        let Some(source) = &settings.keys else { return Ok(None) };
        let unusable = |error: Error| error.context(format_args!("cannot use {source} for --oauth-jwks"));
        let reader = Reader::new(runtime, source, settings.authority.as_deref()).map_err(unusable)?;
        let keyring = Arc::new(Keyring::open(source.to_string(), reader.read()).await.map_err(unusable)?);

        let interval = if matches!(source, KeySource::File(_)) { FILE_INTERVAL } else { settings.refresh_interval };
        let failures = runtime.counter("rangelog_access_key_read_failures_total");
        failures.increment(keyring.is_failing().into());
        let followed = keyring.clone();
        runtime.spawn("token keys", async move {
            followed.follow(interval, || async { reader.read().await.inspect_err(|_| failures.increment(1)) }).await;
        });
        Ok(Some(Self { runtime: runtime.clone(), settings, keyring, checking: Semaphore::new(CHECKS_AT_ONCE).into() }))
    }

    /// A bad token gives `Unauthenticated`, with a reason that quotes nothing of it but what the provider has signed.
    pub async fn verify(&self, token: &str) -> Result<Bearer> {
        let header = header_of(token).map_err(refusal)?;
        let keys = self.keyring.keys_for(header.kid.as_deref()).await?;
        // The permit moves into the work, since that goes on even if the client hangs up.
        let permit = self.checking.clone().acquire_owned().await;
        let token = token.to_owned();
        let claims = self.runtime.blocking(move || (keys.verify(&token, &header), permit).0).await;
        claims.and_then(|claims| self.settings.judge(&claims, self.runtime.now_ms())).map_err(refusal)
    }
}

fn header_of(token: &str) -> Result<Header, String> {
    if token.len() > MAX_TOKEN_BYTES {
        return Err(format!("it is longer than {MAX_TOKEN_BYTES} bytes"));
    }
    let header = jsonwebtoken::decode_header(token).ok().filter(|it| it.alg.family() != AlgorithmFamily::Hmac);
    header.ok_or_else(|| "it is not a JWT that is signed with RSA, ES256, ES384 or EdDSA".to_owned())
}

fn refusal(why: String) -> Error {
    ErrorKind::Unauthenticated.error(format!("the token is no login: {why}"))
}
