//! Decides whether what a provider has signed (RFC 7519) is a login here, whose, and for how long.

use std::time::Duration;

use serde_json::{Map, Value};

use super::TokenSettings;

/// How far the provider's clock may be ahead. Expiry has no such allowance, since clients renew well before it.
const CLOCK_SKEW_SECONDS: f64 = 30.0;
/// As good as for ever, and safe to add to an instant.
const LONGEST_LIFETIME_SECONDS: f64 = 365.0 * 86_400.0;

pub(super) type Claims = Map<String, Value>;

/// Who holds a token, and for how much longer that counts.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Bearer {
    pub name: String,
    pub lifetime: Duration,
}

impl TokenSettings {
    /// The reasons quote claims, which the provider wrote and which are no secret.
    pub(super) fn judge(&self, claims: &Claims, now_ms: i64) -> Result<Bearer, String> {
        let claim = |name: &str| claims.get(name).ok_or_else(|| format!("it lacks the claim {name:?}"));
        let seconds_until = |name: &str| match claim(name)?.as_f64() {
            Some(time) => Ok(time - now_ms as f64 / 1000.0),
            None => Err(format!("its claim {name:?} is not a number")),
        };

        let issuer = claim("iss")?;
        if *issuer != self.issuer {
            return Err(format!("its issuer {issuer} is not this node's --oauth-issuer"));
        }
        let audience = claim("aud")?;
        let audiences = audience.as_array().map_or(std::slice::from_ref(audience), Vec::as_slice);
        if !self.audiences.iter().any(|own| audiences.iter().any(|named| named == own)) {
            return Err(format!("its audience {audience} is not in this node's --oauth-audience"));
        }
        let left = seconds_until("exp")?;
        if left <= 0.0 {
            return Err(format!("it expired {:.0} s ago by this node's clock", left.abs()));
        }
        let early = if claims.contains_key("nbf") { seconds_until("nbf")? } else { 0.0 };
        if early > CLOCK_SKEW_SECONDS {
            return Err(format!("it is not valid for another {early:.0} s by this node's clock"));
        }
        let name = claim(&self.name_claim)?.as_str();
        let name = name.ok_or_else(|| format!("its claim {:?} is not a text", self.name_claim))?;
        Ok(Bearer { name: name.to_owned(), lifetime: Duration::from_secs_f64(left.min(LONGEST_LIFETIME_SECONDS)) })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Judges good claims at second 1000, with these changes. A null removes a claim.
    fn judge(changes: Value) -> Result<Bearer, String> {
        let audiences = vec!["log".to_owned(), "kafka".to_owned()];
        let settings =
            TokenSettings { issuer: "idp".into(), audiences, name_claim: "azp".into(), ..Default::default() };
        let good = json!({"iss": "idp", "aud": "log", "exp": 1060, "azp": "app", "sub": "7"});
        let mut claims = Claims::from_iter([good, changes].into_iter().flat_map(|it| it.as_object().unwrap().clone()));
        claims.retain(|_, value| !value.is_null());
        settings.judge(&claims, 1_000_000)
    }

    #[test]
    fn a_token_counts_until_it_expires() {
        let bearer = |seconds| Ok(Bearer { name: "app".to_owned(), lifetime: Duration::from_secs_f64(seconds) });
        assert_eq!(judge(json!({"aud": ["mail", "kafka"], "nbf": 1030})), bearer(60.0));
        assert_eq!(judge(json!({"exp": 1000.5})), bearer(0.5));
        assert_eq!(judge(json!({"exp": 1e300})), bearer(LONGEST_LIFETIME_SECONDS));
    }

    #[test]
    fn no_claim_may_be_missing_or_wrong() {
        for (changes, cause) in [
            (json!({"iss": null}), r#"lacks the claim "iss""#),
            (json!({"iss": "idp/"}), "--oauth-issuer"),
            (json!({"iss": ["idp"]}), "--oauth-issuer"),
            (json!({"aud": null}), r#"lacks the claim "aud""#),
            (json!({"aud": "logs"}), "--oauth-audience"),
            (json!({"aud": []}), "--oauth-audience"),
            (json!({"exp": null}), r#"lacks the claim "exp""#),
            (json!({"exp": 1000}), "expired 0 s ago"),
            (json!({"exp": "2000"}), "not a number"),
            (json!({"nbf": 1031}), "another 31 s"),
            (json!({"nbf": "0"}), "not a number"),
            (json!({"azp": null}), r#"lacks the claim "azp""#),
            (json!({"azp": ["app"]}), "not a text"),
        ] {
            let why = judge(changes.clone()).unwrap_err();
            assert!(why.contains(cause), "{changes}: {why}");
        }
    }
}
